//! Which pairs of GPUs have no P2P, and the way that their data takes through host memory.

use crate::graph::{Link, Topology};
use crate::link::LinkType;

impl Topology {
    /// Whether a pair's data goes through host memory. A test or the driver decides. Without
    /// either, a GPU's model does.
    pub(crate) fn lacks_p2p(&self, a: usize, b: usize, link: Link) -> bool {
        if let Some(has_p2p) = link.p2p() {
            return !has_p2p;
        }
        let lacks_it = |gpu| self.model(gpu).is_some_and(has_no_p2p_over_pcie);
        link.kind().nvlinks() == 0 && (lacks_it(a) || lacks_it(b))
    }

    /// The path of a pair without P2P. An NVLink hides which sockets it joins, so its pair counts
    /// as on one socket only if the NUMA affinities show that.
    pub(crate) fn path_through_host(&self, a: usize, b: usize, kind: LinkType) -> LinkType {
        let numa = |index| self.gpu(index).and_then(|gpu| gpu.numa.as_ref());
        let shares_numa = numa(a).is_some() && numa(a) == numa(b);
        match kind {
            LinkType::NvLink(_) if !shares_numa => LinkType::CrossSocket,
            _ => kind.max(LinkType::SameSocket),
        }
    }

    /// The GPUs whose place in a set depends on P2P, of which the source says nothing: those that
    /// share a PCIe switch on a node that also has other paths. NVLinks show that there is P2P.
    #[doc(hidden)]
    pub fn gpus_with_unknown_p2p(&self) -> Vec<usize> {
        let kinds = || self.links().map(|(_, _, link)| link.kind());
        if kinds().any(|kind| kind.nvlinks() > 0) || kinds().all(LinkType::is_under_switch) {
            return Vec::new();
        }
        let is_unknown = |link: Link| {
            link.kind().is_under_switch() && link.p2p().is_none() && !link.is_through_host()
        };
        let count = self.gpu_count();
        let has_such_link = |a| (0..count).filter_map(|b| self.link(a, b)).any(is_unknown);
        (0..count).filter(|&gpu| self.model(gpu).is_none() && has_such_link(gpu)).collect()
    }

    fn model(&self, gpu: usize) -> Option<&str> {
        self.gpu(gpu)?.model.as_deref()
    }
}

/// Whether a model is a GeForce RTX card, however its name is spelt. Those are numbered 2050 to
/// 5090, with a 0 second and 5 to 9 third, which tells them from a workstation's RTX 4000 or 5880.
pub(crate) fn has_no_p2p_over_pcie(model: &str) -> bool {
    let model = model.to_ascii_uppercase();
    let Some((_, after_rtx)) = model.split_once("RTX") else { return false };
    let number = after_rtx.trim_start_matches([' ', '-', '_']).as_bytes();
    matches!(number, [b'2'..=b'9', b'0', b'5'..=b'9', b'0', ..])
}

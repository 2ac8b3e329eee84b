//! Why an ask does not fit, with the nodes counted by reason.

use super::{Ask, Basis, Inventory, Lack, Need, View};
use crate::cluster::Level;
use crate::cluster::names::counted;

impl Inventory {
    pub fn misfits(&self, ask: &Ask, basis: Basis) -> String {
        if self.by_name().is_empty() {
            return "0 of 0 nodes fit: no node is registered".into();
        } else if let Some(node) = ask.node.as_ref().filter(|&node| self.id(node).is_none()) {
            return format!("0 of 0 nodes fit: node {node} has been removed");
        }
        let any = ask.least_on_a_node();
        let view = self.view(ask, &any, basis);
        if ask.containers == 1 {
            return self.count_nodes(ask, &any, &view);
        }
        let wanted =
            format!("{} of {}", counted(ask.containers, "container"), counted(ask.gpus, "GPU"));
        if view.room() < ask.containers {
            return format!(
                "there is room for {} of {wanted}; {}",
                view.room(),
                self.count_nodes(ask, &any, &view)
            );
        }
        let family_view = |family| self.view(ask, &ask.some_on_a_node(Some(family)), basis);
        let views = Vec::from_iter(self.families_for(ask).into_iter().map(family_view));
        let most = views.iter().map(|view| view.room()).max().unwrap_or(0);
        if most < ask.containers {
            let fix = match self.fits(&Ask { mix_models: true, ..ask.clone() }, basis) {
                true => "`mix_models` would let it use several",
                false => {
                    "a gang does not mix models unless told to, and never real GPUs with simulated"
                }
            };
            return format!(
                "no one GPU model has room for {wanted}, the most is for {most}; {fix}"
            );
        }
        match (ask.level(), &ask.ideal) {
            (_, Some((level, cost))) if self.fits(&Ask { ideal: None, ..ask.clone() }, basis) => {
                format!("no {} holds {wanted} at the ideal cost of {cost}", level.noun())
            }
            (level, _) => self.count_areas(ask, level, &wanted, &views),
        }
    }

    fn count_nodes(&self, ask: &Ask, need: &Need, view: &View) -> String {
        let nodes = if ask.node.is_some() { 1 } else { self.by_name().len() };
        let lacks = || view.lack_counts().iter().filter(|&(_, &count)| count > 0);
        let clause = |(&lack, &count): (&Lack, &usize)| {
            let (one, several) = if matches!(
                lack,
                Lack::Admission
                    | Lack::Confirmation
                    | Lack::Selectors
                    | Lack::Kubelet
                    | Lack::NodeManager
                    | Lack::Service
            ) {
                ("is", "are")
            } else {
                ("has", "have")
            };
            format!("{count} {} {}", if count == 1 { one } else { several }, describe(lack, need))
        };
        let fitting = nodes - lacks().map(|(_, count)| count).sum::<usize>();
        let what = if ask.containers > 1 { " a container" } else { "" };
        match Vec::from_iter(lacks().map(clause)).join(", ").as_str() {
            "" => format!("{fitting} of {nodes} nodes fit{what}, and there are no more"),
            clauses => format!("{fitting} of {nodes} nodes fit{what}: {clauses}"),
        }
    }

    /// For a gang that the cluster has room for, but not within its level.
    fn count_areas(
        &self,
        ask: &Ask,
        level: Level,
        wanted: &str,
        views: &[std::sync::Arc<View>],
    ) -> String {
        let mut parts = Vec::new();
        if level <= Level::Node || ask.node.is_some() {
            let whole = ask.all_on_a_node(None, level == Level::Nvlink);
            let most =
                views.iter().filter_map(|view| view.ranked().map(|(_, room, _)| room).max()).max();
            let lack = match most.unwrap_or(0) {
                most if most < ask.containers => format!("the most is {most}"),
                _ => format!("those with room have {}", describe(Lack::NvlinkSet, &whole)),
            };
            let nodes = if ask.node.is_some() { 1 } else { self.by_name().len() };
            parts.push(format!("0 of {nodes} nodes hold {wanted}: {lack}"));
        }
        if level != Level::Node && ask.node.is_none() {
            let areas =
                Vec::from_iter(self.layout().areas.iter().filter(|area| area.level == level));
            let room = |vertex| views.iter().map(|view| view.room_below(vertex)).max().unwrap_or(0);
            parts.push(match areas.iter().rev().max_by_key(|area| room(area.vertex)) {
                Some(area) => format!(
                    "0 of {} {}s hold {wanted}: the roomiest, {}, holds {}",
                    areas.len(),
                    level.noun(),
                    area.name.as_deref().unwrap_or_default(),
                    room(area.vertex)
                ),
                None => {
                    format!(
                        "no registered node is in any {}, and nothing tighter holds {wanted}",
                        level.noun()
                    )
                }
            });
        }
        parts.join("; ")
    }
}

/// Completes "the node has …".
fn describe(lack: Lack, need: &Need) -> String {
    let gpus = need.gpus * need.together.map_or(1, |(containers, _)| containers);
    let too_few = |what: &str| match gpus {
        1 => format!("no GPU {what}"),
        _ => format!("under {gpus} GPUs {what}"),
    };
    let conditions = || need.conditions.iter();
    match lack {
        Lack::FreeGpus if gpus == 1 => "no free GPU".into(),
        Lack::FreeGpus => format!("under {gpus} free GPUs"),
        Lack::UsableGpus => "too many GPUs withheld (in MIG mode or lost)".into(),
        Lack::NvlinkSet => format!("no NVLink set of {gpus}"),
        Lack::SocketSet => format!("no set of {gpus} within one socket"),
        Lack::Steps => "no set that the step budget could find".into(),
        Lack::IdealSet => format!("no set of the ideal cost {}", need.ideal_cost.unwrap_or(0)),
        Lack::UnreservedGpus => "room that is kept for a waiting allocation".into(),
        Lack::FaultyGpus => "a faulty GPU".into(),
        Lack::BusyGpus => "a GPU that is busy with a process of no allocation".into(),
        Lack::HeldBackGpus => "GPUs of an ended job that are not yet reported idle".into(),
        Lack::Admission => "cordoned".into(),
        Lack::Agent => "a silent agent".into(),
        Lack::Confirmation => "unconfirmed since a restore".into(),
        Lack::Launcher => "no agent that starts ranks".into(),
        Lack::Labels => {
            let labels = conditions()
                .flat_map(|each| &each.labels)
                .map(|(name, value)| format!("{name}={value}"));
            format!("no label {}", Vec::from_iter(labels).join(" or no "))
        }
        Lack::Model | Lack::Family => {
            let models = Vec::from_iter(conditions().filter_map(|each| each.model.as_deref()));
            too_few(&format!("of model {}", models.join(" and ")))
        }
        Lack::Memory => too_few(&format!(
            "with {} MiB",
            conditions().filter_map(|each| each.memory_mib).max().unwrap_or(0)
        )),
        Lack::Requests => "too little left of what else the pods request".into(),
        Lack::Selectors => "ruled out by the pods' selectors or tolerations, or not ready".into(),
        Lack::Kubelet => "owned by a kubelet".into(),
        Lack::NodeManager => "owned by a NodeManager".into(),
        Lack::Service => "not owned by a kubelet".into(),
        Lack::Nic => too_few("near a NIC"),
    }
}

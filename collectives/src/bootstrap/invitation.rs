//! What rank 0 tells the members through the rendezvous, and its form as an `Offer`.

use tightknit_client::Offer;

use super::listener::ListenAddress;
use super::token::random_token;
use crate::Error;
use crate::nccl::NcclId;

/// Rises whenever ranks of two versions could not understand each other.
const PROTOCOL: &str = "1";

pub(super) struct Invitation {
    /// What a connection to any member's listener must show.
    pub key: String,
    /// Where rank 0 listens.
    pub root: ListenAddress,
    pub nccl_id: Option<NcclId>,
}

impl Invitation {
    pub fn new(root: ListenAddress, nccl_id: Option<NcclId>) -> Result<Self, Error> {
        Ok(Self { key: random_token()?, root, nccl_id })
    }

    pub fn to_offer(&self) -> Offer {
        let mut offer = Offer::new();
        offer.insert("protocol".into(), PROTOCOL.into());
        offer.insert("key".into(), self.key.clone());
        if let Some(name) = &self.root.local {
            offer.insert("local".into(), name.clone());
        }
        if let Some(address) = self.root.tcp {
            offer.insert("tcp".into(), address.to_string());
        }
        if let Some(id) = &self.nccl_id {
            offer.insert("nccl_id".into(), hex::encode(id.as_bytes()));
        }
        offer
    }

    pub fn from_offer(offer: &Offer) -> Result<Self, Error> {
        Self::parse(offer).ok_or_else(|| {
            Error::host("read rank 0's offer")("run the same Tightknit version on every rank")
        })
    }

    fn parse(offer: &Offer) -> Option<Self> {
        if offer.get("protocol")? != PROTOCOL {
            return None;
        }
        let tcp = match offer.get("tcp") {
            Some(address) => Some(address.parse().ok()?),
            None => None,
        };
        let nccl_id = match offer.get("nccl_id") {
            Some(id) => Some(NcclId::from_hex(id)?),
            None => None,
        };
        let root = ListenAddress { local: offer.get("local").cloned(), tcp };
        Some(Self { key: offer.get("key")?.clone(), root, nccl_id })
    }
}

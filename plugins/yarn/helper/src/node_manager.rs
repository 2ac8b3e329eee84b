//! Reads a NodeManager's assignments from its REST resource.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use tightknit_client::Access;
use tightknit_topology::shared::excerpt;
use ureq::Agent;
use ureq::http::Uri;

use crate::{Device, Error};

const RESOURCE: &str = "/ws/v1/node/resources/nvidia.com%2Fgpu";
const DEADLINE: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: u64 = 1 << 20;
const MAX_ID_BYTES: usize = 100;

/// The web address of a NodeManager.
#[derive(Debug)]
pub struct NodeManager {
    url: String,
    agent: Agent,
}

/// Hadoop leaves out an empty list.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resource {
    total_devices: Vec<Listed>,
    assigned_devices: Vec<Assigned>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Assigned {
    container_id: Option<String>,
    device: Option<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    id: usize,
    #[serde(rename = "busID")]
    bus_id: String,
}

impl NodeManager {
    /// The one at `url`, whose certificate, if it has TLS, comes from the authority in `ca_file`.
    pub fn new(url: &str, ca_file: Option<PathBuf>) -> Result<Self, Error> {
        let is_web = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        if !url.parse().is_ok_and(is_web) || url.contains(['?', '#', '@']) {
            return Err(Error::BadInput(
                "the NodeManager's address must be a URL like http://127.0.0.1:8042, with no user or query".into(),
            ));
        }
        let mut access = Access::default();
        access.ca_file = ca_file;
        let agent = access.http_agent().map_err(|error| Error::BadInput(error.to_string()))?;
        Ok(Self { url: format!("{}{RESOURCE}", url.trim_end_matches('/')), agent })
    }

    /// Each assigned GPU, after the id of its container.
    pub(crate) fn assignments(&self) -> Result<Vec<(String, Device)>, String> {
        self.fetch()
            .and_then(|reply| read(&reply))
            .map_err(|problem| format!("cannot read {}: {problem}", self.url))
    }

    fn fetch(&self) -> Result<Vec<u8>, String> {
        let request = self.agent.get(&self.url).header("Accept", "application/json");
        let request = request.config().timeout_global(Some(DEADLINE)).build();
        let mut response = request.call().map_err(|error| error.to_string())?;
        let advice = match response.status().as_u16() {
            200 => {
                let body = response.body_mut().with_config().limit(MAX_REPLY_BYTES);
                return body.read_to_vec().map_err(|error| error.to_string());
            }
            401 | 403 => "it must let anonymous callers read; Kerberos is not supported",
            500.. => "its own log has the cause",
            _ => "give the NodeManager's web address, which is yarn.nodemanager.webapp.address",
        };
        Err(format!("{}; {advice}", response.status()))
    }
}

fn read(reply: &[u8]) -> Result<Vec<(String, Device)>, String> {
    let resource: Resource = serde_json::from_slice(reply)
        .map_err(|error| format!("this is no NodeManager's list of devices: {error}"))?;
    // It answers 200 for a resource that it does not have, which must not pass for an idle node.
    if resource.total_devices.is_empty() {
        return Err(
            "it has no nvidia.com/gpu; check its pluggable-device-framework settings".into()
        );
    }
    let assignment = |assigned: Assigned| {
        let (container_id, Listed { id, bus_id }) = (assigned.container_id.zip(assigned.device)).ok_or(
            "its assignments are blank, as in Hadoop 3.5.0; put Tightknit's jar on its class path",
        )?;
        let is_name = (1..=MAX_ID_BYTES).contains(&container_id.len())
            && container_id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        match Device::new(id, &bus_id) {
            Some(device) if is_name => Ok((container_id, device)),
            _ => Err(format!(
                "`{}` with device {id} at `{}` is not a container with a GPU",
                excerpt(&container_id),
                excerpt(&bus_id)
            )),
        }
    };
    resource.assigned_devices.into_iter().map(assignment).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_no_list_of_gpus_is_not_taken_for_an_idle_node() {
        let device = json!({"id": 0, "busID": "0:1:0.0"});
        let odd = json!({"totalDevices": [device], "assignedDevices": [{"containerId": "a\nb", "device": device}]});
        for (reply, cause) in [
            ("{}", "has no nvidia.com/gpu"),
            (r#"{"nmResourceInfo": {"resourceValue": 0}}"#, "has no nvidia.com/gpu"),
            (&json!({"totalDevices": [device], "assignedDevices": [{}]}).to_string(), "are blank"),
            ("<html>", "no NodeManager's list"),
            (&odd.to_string(), "not a container with a GPU"),
        ] {
            let problem = read(reply.as_bytes()).unwrap_err();
            assert!(problem.contains(cause), "{problem}");
        }
    }

    #[test]
    fn only_a_plain_web_address_is_taken() {
        for url in ["", "127.0.0.1:8042", "ftp://a", "http://audio:secret@a", "http://a?b"] {
            assert!(NodeManager::new(url, None).is_err(), "{url}");
        }
        let taken = NodeManager::new("http://127.0.0.1:8042/", None).unwrap();
        assert_eq!(taken.url, format!("http://127.0.0.1:8042{RESOURCE}"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_reply_reads_whole_or_not_at_all(ids in prop::collection::vec(0..128usize, 1..9), cut: prop::sample::Index) {
            let device = |id: &usize| json!({"id": id, "busID": format!("00000000:{id:02X}:00.0"), "status": ""});
            let assigned = |id| json!({"containerId": format!("container_{id}"), "device": device(id)});
            let reply = json!({
                "totalDevices": Vec::from_iter(ids.iter().map(device)),
                "assignedDevices": Vec::from_iter(ids.iter().map(assigned)),
            }).to_string();
            let expected = ids.iter().map(|id| (format!("container_{id}"), format!("{id}=0:{id:x}:0.0").parse().unwrap()));
            prop_assert_eq!(read(reply.as_bytes()), Ok(expected.collect()));
            prop_assert!(read(&reply.as_bytes()[..cut.index(reply.len())]).is_err());
        }
    }
}

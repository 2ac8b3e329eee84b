//! Reads a NodeManager's assignments from its REST resource.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use tightknit_client::Access;
use tightknit_topology::shared::excerpt;
use ureq::Agent;
use ureq::http::Uri;

use crate::device::Device;
use crate::error::Error;

const RESOURCE_PATH: &str = "/ws/v1/node/resources/nvidia.com%2Fgpu";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: u64 = 1 << 20;
const MAX_CONTAINER_ID_BYTES: usize = 100;

/// A client of one NodeManager.
#[derive(Debug)]
pub struct NodeManager {
    url: String,
    http: Agent,
}

/// One GPU that a container has.
#[derive(Debug, PartialEq)]
pub(crate) struct Assignment {
    pub container: String,
    pub device: Device,
}

/// The NodeManager's reply. Hadoop leaves out a list that is empty.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceInfo {
    total_devices: Vec<DeviceInfo>,
    assigned_devices: Vec<AssignedDevice>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AssignedDevice {
    container_id: Option<String>,
    device: Option<DeviceInfo>,
}

#[derive(Deserialize)]
struct DeviceInfo {
    id: usize,
    #[serde(rename = "busID")]
    bus_id: String,
}

impl NodeManager {
    /// `ca_file` has the authority of the NodeManager's certificate, if `url` has TLS.
    pub fn new(url: &str, ca_file: Option<PathBuf>) -> Result<Self, Error> {
        if !is_plain_http_url(url) {
            return Err(Error::BadInput(
                "the NodeManager's address must be a URL like http://127.0.0.1:8042, with no user \
                 or query"
                    .into(),
            ));
        }
        let mut access = Access::default();
        access.ca_file = ca_file;
        let http = access.http_agent().map_err(|error| Error::BadInput(error.to_string()))?;
        Ok(Self { url: format!("{}{RESOURCE_PATH}", url.trim_end_matches('/')), http })
    }

    pub(crate) fn assignments(&self) -> Result<Vec<Assignment>, String> {
        self.fetch()
            .and_then(|reply| parse_reply(&reply))
            .map_err(|problem| format!("cannot read {}: {problem}", self.url))
    }

    fn fetch(&self) -> Result<Vec<u8>, String> {
        let request = self.http.get(&self.url).header("Accept", "application/json");
        let request = request.config().timeout_global(Some(CALL_TIMEOUT)).build();
        let mut response = request.call().map_err(|error| error.to_string())?;
        let status = response.status();
        if status != 200 {
            return Err(format!("{status}; {}", advice_for(status.as_u16())));
        }
        let body = response.body_mut().with_config().limit(MAX_REPLY_BYTES);
        body.read_to_vec().map_err(|error| error.to_string())
    }
}

fn is_plain_http_url(url: &str) -> bool {
    let Ok(uri) = url.parse::<Uri>() else { return false };
    matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['?', '#', '@'])
}

fn advice_for(status: u16) -> &'static str {
    match status {
        401 | 403 => "it must let anonymous callers read; Kerberos is not supported",
        500.. => "its own log has the cause",
        _ => "give the NodeManager's web address, which is yarn.nodemanager.webapp.address",
    }
}

fn parse_reply(reply: &[u8]) -> Result<Vec<Assignment>, String> {
    let resource: ResourceInfo = serde_json::from_slice(reply)
        .map_err(|error| format!("this is no NodeManager's list of devices: {error}"))?;
    // A NodeManager answers 200 for a resource that it lacks. That must not pass for an idle node.
    if resource.total_devices.is_empty() {
        return Err(
            "it has no nvidia.com/gpu; check its pluggable-device-framework settings".into()
        );
    }
    resource.assigned_devices.into_iter().map(check_assignment).collect()
}

fn check_assignment(assigned: AssignedDevice) -> Result<Assignment, String> {
    let AssignedDevice { container_id: Some(container), device: Some(info) } = assigned else {
        return Err("its assignments are blank, as in Hadoop 3.5.0; put Tightknit's jar on its \
                    class path"
            .into());
    };
    match Device::new(info.id, &info.bus_id) {
        Some(device) if is_container_id(&container) => Ok(Assignment { container, device }),
        _ => Err(format!(
            "`{}` with device {} at `{}` is not a container with a GPU",
            excerpt(&container),
            info.id,
            excerpt(&info.bus_id)
        )),
    }
}

fn is_container_id(text: &str) -> bool {
    (1..=MAX_CONTAINER_ID_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn device(id: &usize) -> Value {
        json!({"id": id, "busID": format!("00000000:{id:02X}:00.0"), "status": ""})
    }

    #[test]
    fn what_is_no_list_of_gpus_is_not_taken_for_an_idle_node() {
        let device = json!({"id": 0, "busID": "0:1:0.0"});
        let odd = json!({
            "totalDevices": [device],
            "assignedDevices": [{"containerId": "a\nb", "device": device}],
        });
        for (reply, cause) in [
            ("{}", "has no nvidia.com/gpu"),
            (r#"{"nmResourceInfo": {"resourceValue": 0}}"#, "has no nvidia.com/gpu"),
            (&json!({"totalDevices": [device], "assignedDevices": [{}]}).to_string(), "are blank"),
            ("<html>", "no NodeManager's list"),
            (&odd.to_string(), "not a container with a GPU"),
        ] {
            let problem = parse_reply(reply.as_bytes()).unwrap_err();
            assert!(problem.contains(cause), "{problem}");
        }
    }

    #[test]
    fn only_a_plain_web_address_is_taken() {
        for url in ["", "127.0.0.1:8042", "ftp://a", "http://audio:secret@a", "http://a?b"] {
            assert!(NodeManager::new(url, None).is_err(), "{url}");
        }
        let taken = NodeManager::new("http://127.0.0.1:8042/", None).unwrap();
        assert_eq!(taken.url, format!("http://127.0.0.1:8042{RESOURCE_PATH}"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_reply_reads_whole_or_not_at_all(
            ids in prop::collection::vec(0..128usize, 1..9),
            cut: prop::sample::Index,
        ) {
            let mut assigned = Vec::new();
            let mut expected = Vec::new();
            for id in &ids {
                let container = format!("container_{id}");
                assigned.push(json!({"containerId": container, "device": device(id)}));
                let device = format!("{id}=0:{id:x}:0.0").parse()?;
                expected.push(Assignment { container, device });
            }
            let total: Vec<Value> = ids.iter().map(device).collect();
            let reply = json!({"totalDevices": total, "assignedDevices": assigned}).to_string();
            prop_assert_eq!(parse_reply(reply.as_bytes()), Ok(expected));
            prop_assert!(parse_reply(&reply.as_bytes()[..cut.index(reply.len())]).is_err());
        }
    }
}

//! A real service on loopback for one test, and ways to call it.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use nix::sys::signal::Signal;
use nix::unistd::{Uid, User};
use serde_json::Value;
use tempfile::TempDir;
use tightknit_client::{Allocation, AllocationRequest, Client};
use ureq::http::Request;

use super::{DEADLINE, Outcome, PAIRS, Process, eventually, tightknit};

/// `tightknit serve` with a data folder of its own.
pub struct Service {
    pub address: String,
    pub data: TempDir,
    process: Option<Process>,
}

pub struct Reply {
    pub status: u16,
    pub content_type: String,
    /// The body as JSON, or null if it is not JSON.
    pub body: Value,
    pub text: String,
}

impl Service {
    /// A service that has its address and its folder, and has not been started.
    pub fn stopped() -> Self {
        // Each service has a loopback address of its own, so that nothing takes its port during a
        // restart.
        static SERVICES: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = Ipv4Addr::new(127, high | 1, low, SERVICES.fetch_add(1, Ordering::Relaxed));
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string();
        Self { address, data: TempDir::new().unwrap(), process: None }
    }

    /// A running service with the node `a` of NVLink pairs.
    pub fn with_node() -> Self {
        let mut service = Self::stopped();
        service.start("");
        assert_eq!(service.call("PUT", "/v1/nodes/a", PAIRS).status, 201);
        service
    }

    /// The command that runs this service, with further `arguments`.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command =
            tightknit(&format!("serve --listen {} {arguments} --data-dir", self.address));
        command.arg(self.data.path());
        command
    }

    /// Starts the service, and waits until it listens.
    pub fn start(&mut self, arguments: &str) {
        self.start_as(self.command(arguments));
    }

    /// Like [`Self::start`], with a command that execs [`Self::command`].
    pub fn start_as(&mut self, mut command: Command) {
        let mut process = Process::start(&mut command, "");
        // A connection would prove nothing: until it execs, a child that another test has forked
        // still holds the listener that found this port.
        eventually(|| process.log().contains("listening on") || process.has_ended());
        assert!(!process.has_ended(), "{:#?}", process.finish());
        self.process = Some(process);
    }

    pub fn stop(&mut self, signal: Signal) -> Outcome {
        let process = self.process.take().unwrap();
        process.signal(signal);
        process.finish()
    }

    pub fn log(&self) -> String {
        self.process.as_ref().unwrap().log()
    }

    /// The most resident memory that the service has had so far.
    pub fn peak_memory_mib(&self) -> usize {
        self.status_mib("VmHWM:")
    }

    /// The address space that the service has mapped now.
    pub fn address_space_mib(&self) -> usize {
        self.status_mib("VmSize:")
    }

    fn status_mib(&self, label: &str) -> usize {
        let id = self.process.as_ref().unwrap().id();
        let status = std::fs::read_to_string(format!("/proc/{id}/status")).unwrap();
        let size = status.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        size.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// Runs a command of the binary against this service.
    pub fn cli(&self, arguments: &str, input: &str) -> Outcome {
        super::run(&mut self.caller(arguments), input)
    }

    /// A command of the binary that finds this service in its environment.
    pub fn caller(&self, arguments: &str) -> Command {
        let mut command = tightknit(arguments);
        command.env(tightknit_client::env::URL, format!("http://{}", self.address));
        // An agent's state goes with the service's folder, which also ends the tasks that are left.
        command.env("XDG_STATE_HOME", self.data.path());
        command
    }

    /// Starts an agent for a node of simulated NVLink pairs, and waits until it has reported.
    pub fn agent(&self, node: &str, arguments: &str) -> Process {
        let mut command = self.caller(&format!("agent --node {node} --topology - {arguments}"));
        let mut agent = Process::start(&mut command, PAIRS);
        let is_reporting =
            || self.client().node(node).unwrap().agent.as_deref() == Some("reporting");
        eventually(|| agent.has_ended() || (agent.log().contains("registered") && is_reporting()));
        assert!(!agent.has_ended(), "{:#?}", agent.finish());
        agent
    }

    /// As [`Self::agent`], for an agent that runs jobs under our own account, without cgroups.
    pub fn launching_agent(&self, node: &str, arguments: &str) -> Process {
        let account = User::from_uid(Uid::effective()).unwrap().unwrap().name;
        self.agent(node, &format!("--launch-as {account} --allow-root --no-cgroups {arguments}"))
    }

    pub fn client(&self) -> Client {
        Client::new(&format!("http://{}", self.address)).unwrap()
    }

    pub fn allocate(&self, gpus: usize) -> Allocation {
        self.client().allocate(&AllocationRequest::new(gpus), None).unwrap()
    }

    /// Sends this text on a new connection, for a request that an HTTP client would not make.
    pub fn send_raw(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    pub fn call(&self, method: &str, path: &str, body: &str) -> Reply {
        self.call_with(&[], method, path, body)
    }

    pub fn call_with(
        &self,
        headers: &[(&str, &str)],
        method: &str,
        path: &str,
        body: &str,
    ) -> Reply {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent: ureq::Agent = config.timeout_global(Some(DEADLINE)).build().into();
        let mut request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let mut response = agent.run(request.body(body).unwrap()).unwrap_or_else(|error| {
            let log = self.process.as_ref().map(Process::log).unwrap_or_default();
            panic!("{method} {path}: {error}; the service wrote:\n{log}")
        });
        let content_type = response.body().mime_type().unwrap_or_default().to_owned();
        let text = response.body_mut().read_to_string().unwrap();
        let body = serde_json::from_str(&text).unwrap_or_default();
        Reply { status: response.status().as_u16(), content_type, body, text }
    }
}

//! A running service, and connections to it.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::{JoinSet, LocalSet};

const CONNECTIONS: usize = 64;

/// A running `tightknit serve`.
pub struct Service {
    process: Child,
    address: String,
}

impl Service {
    pub fn start(etcd: Option<&str>, folder: &Path) -> Self {
        let address = free_address();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tightknit"));
        command.args(["serve", "--listen", &address]).env_clear().stderr(Stdio::null());
        match etcd {
            Some(url) => command.args(["--store", url]),
            None => command.arg("--data-dir").arg(folder),
        };
        let process = command.spawn().unwrap();
        let mut service = Self { process, address };
        while std::net::TcpStream::connect(&service.address).is_err() {
            assert!(service.process.try_wait().unwrap().is_none(), "the service did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        service
    }

    /// Opens a connection. The service closes one that stays idle for 15 s.
    pub async fn connect(&self) -> Connection {
        let stream = TcpStream::connect(&self.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Connection { stream: BufReader::new(stream), latencies: Vec::new() }
    }

    /// Does `work` for each number below `count`, which all connections take from one counter.
    /// Returns the latency of every request.
    pub async fn in_parallel(
        &self,
        count: usize,
        work: impl AsyncFn(&mut Connection, usize) + Copy + 'static,
    ) -> Vec<Duration> {
        let next_number = Rc::new(Cell::new(0));
        let thread = LocalSet::new();
        let mut callers = JoinSet::new();
        for _ in 0..CONNECTIONS {
            let next_number = Rc::clone(&next_number);
            let mut connection = self.connect().await;
            let caller = async move {
                while next_number.get() < count {
                    let number = next_number.replace(next_number.get() + 1);
                    work(&mut connection, number).await;
                }
                connection.latencies
            };
            callers.spawn_local_on(caller, &thread);
        }
        thread.run_until(callers.join_all()).await.concat()
    }

    pub fn resident_bytes(&self) -> usize {
        self.memory_bytes("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> usize {
        self.memory_bytes("VmHWM:")
    }

    fn memory_bytes(&self, field: &str) -> usize {
        let status = read(format!("/proc/{}/status", self.process.id()));
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        let kibibytes: usize = value.trim_end_matches("kB").trim().parse().unwrap();
        1024 * kibibytes
    }

    /// A clock of the CPU time that the writer thread uses. Every other caller waits for that time.
    pub fn writer_clock(&self) -> ThreadClock {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        let mut threads = threads.map(|thread| thread.unwrap().path());
        let is_writer = |thread: &PathBuf| {
            std::fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "writer\n")
        };
        ThreadClock { schedstat: threads.find(is_writer).unwrap().join("schedstat") }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.process.kill().is_ok() {
            let _ = self.process.wait();
        }
    }
}

pub struct ThreadClock {
    schedstat: PathBuf,
}

impl ThreadClock {
    /// The thread's CPU time so far. The kernel brings it up to date when the thread sleeps.
    pub fn read(&self) -> Duration {
        let nanoseconds = read(&self.schedstat).split(' ').next().unwrap().parse().unwrap();
        Duration::from_nanos(nanoseconds)
    }
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn free_address() -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().to_string()
}

/// An HTTP connection with one request in flight at a time.
pub struct Connection {
    stream: BufReader<TcpStream>,
    latencies: Vec<Duration>,
}

pub struct Reply {
    pub status: u16,
    /// The `Location` header, or empty.
    pub location: String,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> T {
        serde_json::from_slice(&self.body).unwrap()
    }
}

impl Connection {
    /// Times one request, which must succeed.
    pub async fn call(&mut self, route: &str, body: &str) -> Reply {
        self.call_allowing(&[], route, body).await
    }

    /// Times one request, which must succeed or get one of the statuses `refusals`.
    pub async fn call_allowing(&mut self, refusals: &[u16], route: &str, body: &str) -> Reply {
        let request = request(route, body);
        let start = Instant::now();
        self.stream.write_all(request.as_bytes()).await.unwrap();
        let reply = self.read_reply().await;
        self.latencies.push(start.elapsed());

        let is_expected = reply.status < 300 || refusals.contains(&reply.status);
        assert!(is_expected, "{route} {body}: {}", String::from_utf8_lossy(&reply.body));
        reply
    }

    /// Makes a request that must succeed, and drops its body piece by piece. To keep a backup would
    /// stall this thread in page faults, and with it the timing of every other connection.
    pub async fn download(&mut self, route: &str) {
        self.stream.write_all(request(route, "").as_bytes()).await.unwrap();
        let head = self.read_head().await;
        assert_eq!(head.status, 200, "{route}");
        let mut body = (&mut self.stream).take(head.content_length as u64);
        let received = tokio::io::copy_buf(&mut body, &mut tokio::io::sink()).await.unwrap();
        assert_eq!(received, head.content_length as u64, "{route} was cut off");
    }

    async fn read_reply(&mut self) -> Reply {
        let Head { status, location, content_length } = self.read_head().await;
        let mut body = vec![0; content_length];
        self.stream.read_exact(&mut body).await.unwrap();
        Reply { status, location, body }
    }

    async fn read_head(&mut self) -> Head {
        // The head ends with an empty line.
        let mut head = String::new();
        while self.stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
        let status = head.split(' ').nth(1).expect("the service closed the connection");
        let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name));
        Head {
            status: status.parse().unwrap(),
            location: header("location: ").unwrap_or_default().into(),
            content_length: header("content-length: ").map_or(0, |length| length.parse().unwrap()),
        }
    }
}

/// What the benchmarks need of a reply's status line and headers.
struct Head {
    status: u16,
    location: String,
    content_length: usize,
}

fn request(route: &str, body: &str) -> String {
    format!(
        "{route} HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: {}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        fastrand::u64(..),
        body.len()
    )
}

/// The time that this many hundredths of `times` lie below.
pub fn percentile(times: &mut [Duration], hundredths: usize) -> Duration {
    *times.select_nth_unstable(times.len() * hundredths / 100).1
}

/// A folder for a store, on the disk that holds the build.
pub fn data_folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A UUID that no other GPU has.
pub fn gpu_uuid(node: usize, gpu: usize) -> String {
    format!("GPU-{node:08x}-0000-0000-0000-{gpu:012x}")
}

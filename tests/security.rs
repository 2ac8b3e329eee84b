//! Tokens and roles, TLS, web pages, and the limits that keep one caller from blocking the others.

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::path::Path;

use nix::sys::signal::Signal;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;
use support::*;
use tightknit_client::env;

/// The callers, by the letter that stands for each in the table of routes.
const CALLERS: [(char, &str); 6] = [
    ('r', "eval --role reader"),
    ('u', "audio --role user --queues research"),
    ('o', "bio --role user --queues *"),
    ('n', "a --role node"),
    ('m', "b --role node"),
    ('A', "root --role admin"),
];
const QUEUES: &str = "queues: [{name: research, queues: [{name: vision}]}, {name: default}, \
                      {name: a, usage_half_life_seconds: 60}]";

struct Secured {
    service: Service,
    tokens: BTreeMap<char, String>,
}

impl Secured {
    fn new() -> Self {
        let mut service = Service::stopped();
        let file = service.data.path().join("tokens.yaml").display().to_string();
        let mut tokens = BTreeMap::new();
        for (letter, arguments) in CALLERS {
            let output = service.cli(&format!("token {arguments} --file {file}"), "").succeeded();
            tokens.insert(letter, output.trim().to_owned());
        }
        service.start(&format!("--tokens {file}"));
        let secured = Self { service, tokens };
        assert_eq!(secured.call('n', "PUT", "/v1/nodes/a", PAIRS).0, 201);
        assert_eq!(secured.call('A', "PUT", "/v1/queues", QUEUES).0, 200);
        secured
    }

    /// A letter without a token calls with none.
    fn call(&self, caller: char, method: &str, path: &str, body: &str) -> (u16, serde_json::Value) {
        let bearer = self.tokens.get(&caller).map(|token| format!("Bearer {token}"));
        let mut headers = Vec::new();
        if let Some(bearer) = &bearer {
            headers.push(("Authorization", bearer.as_str()));
        }
        // Bodies that start alike share a key, so a test can send one key as two callers.
        let key = body.get(..9).unwrap_or("none");
        if !key.contains(['\t', '\n']) {
            headers.push(("Idempotency-Key", key));
        }
        let reply = self.service.call_with(&headers, method, path, body);
        (reply.status, if reply.body.is_null() { reply.text.into() } else { reply.body })
    }
}

#[test]
fn every_route_lets_in_exactly_its_roles() {
    let secured = Secured::new();
    let allocate = r#"{"gpus": 1, "queue": "vision"}"#;
    let grant = secured.call('u', "POST", "/v1/allocations", allocate).1;
    let secret = &grant["containers"][0]["env"][env::CLIQUE_SECRET];
    let join = json!({"secret": secret, "rank": 0, "size": 1, "attempt": "a"}).to_string();
    let as_agent = format!("Bearer {}", secured.tokens[&'n']);
    let as_agent = [("Authorization", as_agent.as_str()), ("Tightknit-Capabilities", "jobs")];
    secured.service.call_with(&as_agent, "PUT", "/v1/nodes/a/report", r#"{"launch_address": "a"}"#);
    // The job waits for the GPU that is taken.
    let job = r#"{"request": {"gpus": 8, "queue": "vision"}, "command": ["true"]}"#;
    let result = r#"{"secret": "wrong", "result": {"kilobytes_per_second": 1, "pairs": []}}"#;
    // Each route lists the letters of the callers that it lets in. `-` has no token.
    let everyone = "-ruonmA";
    let readers = "ruoA";
    let routes = [
        ("GET /healthz", "", everyone),
        ("GET /readyz", "", everyone),
        ("GET /openapi.json", "", everyone),
        ("GET /v1/caller", "", everyone),
        ("GET /v1/version", "", everyone),
        ("POST /v1/jobs", job, "uoA"),
        ("GET /v1/jobs", "", readers),
        ("GET /v1/jobs/{job}", "", readers),
        ("PATCH /v1/jobs/{job}", "{}", "uA"),
        ("GET /v1/jobs/{job}/logs", "", "uA"),
        ("POST /v1/jobs/{job}/output", "{}", "uA"),
        ("DELETE /v1/jobs/{job}", "", "uA"),
        ("PUT /v1/nodes/{name}/logs/{stream}", "{}", "nA"),
        ("PUT /v1/allocations/{id}/terminal", "{}", "uoA"),
        ("GET /v1/nodes/{name}/terminals/{id}", "", "nA"),
        ("GET /v1/overview", "", readers),
        ("POST /v1/playground", r#"{"gpus": 1, "topology": "links: [[X]]"}"#, readers),
        ("GET /v1/nodes/{name}/inspection", "", readers),
        ("GET /metrics", "", readers),
        ("GET /v1/backup", "", "A"),
        ("GET /v1/events", "", readers),
        ("GET /v1/audit", "", readers),
        ("GET /v1/usage", "", readers),
        ("GET /v1/findings", "", readers),
        ("POST /v1/measurements", r#"{"timeout_seconds": 0}"#, "A"),
        ("GET /v1/measurements/{id}", "", readers),
        ("DELETE /v1/measurements/{id}", "", "A"),
        // Only a test's secret lets a result in, and no caller here has one.
        ("PUT /v1/cliques/{name}/result", result, everyone),
        ("GET /v1/queues", "", readers),
        ("GET /v1/queues/{name}/usage", "", readers),
        ("PUT /v1/queues", QUEUES, "A"),
        ("PUT /v1/domains", "SwitchName=r Nodes=a\n\n", "A"),
        ("GET /v1/domains", "", readers),
        ("DELETE /v1/domains", "", "A"),
        ("GET /v1/nodes", "", readers),
        ("GET /v1/nodes/{name}", "", "ruonA"),
        ("GET /v1/nodes/{name}/topology", "", readers),
        ("PUT /v1/nodes/{name}", PAIRS, "nA"),
        ("PATCH /v1/nodes/{name}", "{}", "A"),
        ("DELETE /v1/nodes/{name}", "", "A"),
        ("PUT /v1/nodes/{name}/report", r#"{"launch_address": "a"}"#, "nA"),
        ("GET /v1/nodes/{name}/work", "", "nA"),
        ("POST /v1/allocations", allocate, "uoA"),
        (
            "POST /v1/gangs",
            r#"{"request": {"gpus": 1}, "pods": [{"name": "n/p", "uid": "u"}], "rooms": {}}"#,
            "A",
        ),
        ("PUT /v1/gangs/{id}/rooms", "{}", "A"),
        ("GET /v1/allocations", "", readers),
        ("GET /v1/allocations/{id}", "", readers),
        ("GET /v1/allocations/{id}/explain", "", readers),
        ("POST /v1/allocations/{id}/renew", "", "uA"),
        ("PUT /v1/allocations/{id}/launch", r#"{"command": ["true"]}"#, "uA"),
        ("PUT /v1/nodes/{name}/output/{id}", r#"{"first": 0, "chunks": []}"#, "nA"),
        ("POST /v1/allocations/{id}/output", "{}", "uA"),
        ("DELETE /v1/allocations/{id}/launch", "", "uA"),
        ("POST /v1/cliques/{name}/join", &join, "uonmA"),
        ("POST /v1/cliques/{id}/join", &join, "-runmA"),
        ("DELETE /v1/allocations/{id}", "", "uA"),
    ];
    for (route, body, allowed) in routes {
        let concrete = route.replace("{name}", "a").replace("{id}", grant["id"].as_str().unwrap());
        let concrete = concrete.replace("{job}", "1").replace("{stream}", "1");
        let (method, path) = concrete.split_once(' ').unwrap();
        for caller in everyone.chars() {
            let (status, reply) = secured.call(caller, method, path, body);
            let expected: &[u16] = match (allowed.contains(caller), caller) {
                (true, _) if ["DELETE /v1/nodes/{name}", "POST /v1/gangs"].contains(&route) => {
                    &[409]
                }
                (true, _) if route.ends_with("/rooms") || route.ends_with("/measurements") => {
                    &[422]
                }
                (true, _) if route.contains("/measurements/") || route.ends_with("/result") => {
                    &[404]
                }
                (true, _) if route.contains("terminal") || route.contains("{stream}") => &[404],
                (true, _) => &[200, 201, 204],
                (false, '-') => &[401],
                (false, _) => &[403],
            };
            assert!(expected.contains(&status), "{route} as {caller}: {status} {reply}");
        }
    }
    let document = secured.call('-', "GET", "/openapi.json", "").1;
    let declared = document["paths"].as_object().unwrap().iter().flat_map(|(path, item)| {
        item.as_object()
            .unwrap()
            .keys()
            .map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    let tested = routes.map(|(route, ..)| {
        route.replace("cliques/{id}", "cliques/{name}").replace("{job}", "{id}")
    });
    assert_eq!(BTreeSet::from_iter(declared), BTreeSet::from(tested));
}

#[test]
fn a_user_has_only_their_own_name_queues_keys_and_secrets() {
    let mut secured = Secured::new();
    let post = |caller, body| secured.call(caller, "POST", "/v1/allocations", body);
    let grant = post('u', r#"{"gpus": 1, "queue": "research.vision"}"#).1;
    assert_ne!(post('o', r#"{"gpus": 1, "queue": "research.vision"}"#).1["id"], grant["id"]);
    assert!(
        post('u', r#"{"gpus": 2, "queue": "default"}"#).1["detail"]
            .as_str()
            .unwrap()
            .contains("its queues are research")
    );
    assert_eq!(post('o', r#"{"gpus": 3, "user": "audio"}"#).0, 403);

    let id = grant["id"].as_str().unwrap();
    let secret = grant["containers"][0]["env"][env::CLIQUE_SECRET].as_str().unwrap();
    let join = |secret: &str| {
        let offer = json!({"nccl_id": "the-nccl-id"});
        let body = json!({"secret": secret, "rank": 0, "size": 1, "attempt": "a", "offer": offer});
        secured.call('-', "POST", &format!("/v1/cliques/{id}/join"), &body.to_string()).0
    };
    assert_eq!([join("a guess"), join(secret)], [403, 200]);
    let own = format!("/v1/allocations/{id}");
    let shown = ['u', 'A', 'o', 'r']
        .map(|caller| secured.call(caller, "GET", &own, "").1.to_string().contains(secret));
    assert_eq!(shown, [true, true, false, false]);
    let listings = [
        "/v1/allocations",
        "/v1/events?after=0",
        "/v1/audit",
        "/v1/nodes",
        "/metrics",
        &format!("{own}/explain"),
    ];
    let mut public =
        String::from_iter(listings.map(|path| secured.call('A', "GET", path, "").1.to_string()));
    public += &fs::read_to_string(secured.service.data.path().join("tokens.yaml")).unwrap();
    public += &secured.service.stop(Signal::SIGTERM).stderr;
    assert!(public.contains(r#""by":"audio""#));
    for hidden in secured.tokens.values().map(String::as_str).chain([secret, "the-nccl-id"]) {
        assert!(!public.contains(hidden), "{hidden}");
    }
}

#[test]
fn sighup_revokes_a_token_and_a_bad_file_changes_nothing() {
    let secured = Secured::new();
    let file = secured.service.data.path().join("tokens.yaml");
    let lines = fs::read_to_string(&file).unwrap();
    let reads = |caller| secured.call(caller, "GET", "/v1/nodes", "").0;
    fs::write(&file, format!("{lines}- {{name: x, role: reader, sha256: tk_pasted}}\n")).unwrap();
    secured.service.signal(Signal::SIGHUP);
    eventually(|| secured.service.log().contains("line 7: `sha256` must be"));
    assert!(reads('r') == 200 && !secured.service.log().contains("tk_pasted"));
    fs::write(&file, lines.split_once('\n').unwrap().1.replace('\n', "\r\n")).unwrap();
    secured.service.signal(Signal::SIGHUP);
    eventually(|| reads('r') == 401);
    let list = |token: &str| run(secured.service.caller("list").env(env::TOKEN, token), "");
    list(&secured.tokens[&'r']).failed(2, "the token is unknown or revoked");
    list(&format!(" {}\n", secured.tokens[&'u'])).succeeded();
}

#[test]
fn without_tokens_a_page_of_another_origin_cannot_drive_it() {
    let service = Service::with_node();
    let own = format!("http://{}", service.address);
    for (headers, status) in [
        (&[("Origin", "http://example.com")][..], 403),
        (&[("Origin", "null")], 403),
        (&[("Origin", "http://localhost:1")], 403),
        (&[("Sec-Fetch-Site", "cross-site")], 403),
        (
            &[("Host", "rebound.example.com:7450"), ("Origin", "http://rebound.example.com:7450")],
            403,
        ),
        (&[("Origin", &own), ("Sec-Fetch-Site", "same-origin")], 201),
        (&[("Host", "localhost:7450")], 201),
    ] {
        assert_eq!(
            service.call_with(headers, "POST", "/v1/allocations", r#"{"gpus": 1}"#).status,
            status,
            "{headers:?}"
        );
    }
    assert_eq!(service.client().allocations(None).unwrap().items.len(), 2);
}

/// Writes `NAME-ca.pem`, and `NAME.pem` with `NAME.key` for `host`.
fn write_certificates(folder: &Path, name: &str, host: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate =
        CertificateParams::new([host.into()]).unwrap().signed_by(&key, &authority).unwrap();
    for (ending, pem) in
        [("-ca.pem", authority.pem()), (".pem", certificate.pem()), (".key", key.serialize_pem())]
    {
        fs::write(folder.join(format!("{name}{ending}")), pem).unwrap();
    }
}

#[test]
fn tls_checks_both_sides_and_takes_a_new_certificate_on_sighup() {
    let mut service = Service::stopped();
    let files = tempfile::tempdir().unwrap();
    let host = service.address.split(':').next().unwrap().to_owned();
    let folder = files.path().display();
    for name in ["server", "client", "stranger"] {
        write_certificates(files.path(), name, &host);
    }
    let flags = |key: &str| {
        format!(
            "--tls-cert {folder}/server.pem --tls-key {folder}/{key} \
             --client-ca {folder}/client-ca.pem"
        )
    };
    run(&mut service.command(&flags("client.key")), "")
        .failed(2, "client.key: it is not the key of the certificate");
    service.start(&flags("server.key"));
    let call = |arguments: &str, ca: &str, own: Option<&str>| {
        let mut command = tightknit(arguments);
        command
            .env(env::URL, format!("https://{}", service.address))
            .env(env::CA_FILE, format!("{folder}/{ca}-ca.pem"));
        if let Some(own) = own {
            command.env(env::CERT_FILE, format!("{folder}/{own}.pem"));
            command.env(env::KEY_FILE, format!("{folder}/{own}.key"));
        }
        run(&mut command, PAIRS)
    };
    call("nodes add a - --simulated", "server", Some("client")).succeeded();
    let ranks = call(
        &format!("run --gpus 2 --node a -- {} rank", env!("CARGO_BIN_EXE_tightknit")),
        "server",
        Some("client"),
    );
    assert_eq!(ranks.succeeded().matches(r#""verified":true"#).count(), 2);
    fs::copy(files.path().join("client.pem"), files.path().join("mixed.pem")).unwrap();
    fs::copy(files.path().join("server.key"), files.path().join("mixed.key")).unwrap();
    call("list", "server", Some("mixed"))
        .failed(2, "mixed.key: it is not the key of the certificate");
    service.cli("list", "").failed(1, "write https://");
    call("list", "stranger", Some("client")).failed(1, "set TIGHTKNIT_CA_FILE");
    for own in [None, Some("stranger")] {
        call("list", "server", own).failed(1, "no answer from");
    }

    fs::copy(files.path().join("server-ca.pem"), files.path().join("old-ca.pem")).unwrap();
    write_certificates(files.path(), "server", &host);
    service.signal(Signal::SIGHUP);
    eventually(|| service.log().contains("are reloaded"));
    call("list", "server", Some("client")).succeeded();
    call("list", "old", Some("client")).failed(1, "ertificate");
}

#[test]
fn slow_clients_and_too_many_are_turned_away() {
    let mut service = Service::stopped();
    service.start("--max-connections 40");
    let reply = |mut stream: TcpStream| {
        let mut text = String::new();
        let _ = stream.read_to_string(&mut text);
        text
    };
    let upload = "PUT /v1/nodes/a HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\
                  Content-Length: 8388608\r\n\r\n";
    let uploads = Vec::from_iter((0..33).map(|_| service.send_raw(upload)));
    let stalled =
        Vec::from_iter((0..10).map(|_| service.send_raw("GET /healthz HTTP/1.1\r\nHost: loc")));
    let refusal = reply(service.send_raw("GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    assert!(refusal.starts_with("HTTP/1.1 503") && refusal.contains("40 connections"), "{refusal}");

    let statuses =
        Vec::from_iter(uploads.into_iter().map(|stream| reply(stream)[9..12].to_owned()));
    assert_eq!(
        ["408", "429"].map(|status| statuses.iter().filter(|each| *each == status).count()),
        [32, 1]
    );
    assert!(
        stalled
            .into_iter()
            .map(reply)
            .all(|text| text.is_empty() || text.starts_with("HTTP/1.1 408"))
    );
    assert_eq!(service.call("GET", "/healthz", "").status, 200);
}

#[test]
fn a_user_with_one_queue_need_not_name_it() {
    let secured = Secured::new();
    let allocate = |caller, path, body| secured.call(caller, "POST", path, body);
    for path in ["/v1/allocations?dry_run=true", "/v1/allocations"] {
        assert_eq!(allocate('u', path, r#"{"gpus": 1}"#).1["queue"], "vision");
        assert_eq!(allocate('u', path, r#"{"queue": "default", "gpus": 1}"#).0, 403);
        assert_eq!(allocate('o', path, r#"{"gpus": 1}"#).1["queue"], "default");
    }
}

//! The check's calls to the API server. A call that fails is noted, and the check goes on.

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, ListParams, PostParams};

use crate::api_server::{self, CallError};
use crate::error::Error;

const OBJECTS_PER_PAGE: u32 = 250;

/// A kind of object: its API version, and its name in URLs.
#[derive(Clone, Copy)]
pub struct Kind(pub &'static str, pub &'static str);

/// An object by name, or `Unknown` if the caller may not read it.
pub enum Lookup {
    Found(Box<DynamicObject>),
    Missing,
    Unknown,
}

pub struct Reader {
    kube: kube::Client,
    failures: Vec<String>,
}

impl Reader {
    pub fn new(kube: kube::Client) -> Self {
        Self { kube, failures: Vec::new() }
    }

    /// A sentence for each call that has failed.
    pub fn into_failures(self) -> Vec<String> {
        self.failures
    }

    /// The API server's version, such as `v1.32.4-gke.1415000`. Without it nothing can be checked.
    pub async fn version(&self) -> Result<String, Error> {
        match api_server::call(self.kube.apiserver_version()).await {
            Ok(info) => Ok(info.git_version),
            Err(error) => Err(Error::Failed(format!(
                "cannot reach Kubernetes: {error}; see whether `kubectl version` can"
            ))),
        }
    }

    /// Whether the cluster has this kind, which a CRD defines.
    pub async fn serves(&mut self, Kind(api_version, plural): Kind) -> Option<bool> {
        match api_server::call(self.kube.list_api_group_resources(api_version)).await {
            Ok(list) => Some(list.resources.iter().any(|resource| resource.name == plural)),
            Err(error) if is_not_found(&error) => Some(false),
            Err(error) => {
                self.note(format!("look for {plural}"), &error);
                None
            }
        }
    }

    /// The objects that the query selects; in the whole cluster if `namespace` is `None`.
    pub async fn list(
        &mut self,
        kind: Kind,
        namespace: Option<&str>,
        query: ListParams,
    ) -> Option<Vec<DynamicObject>> {
        let api = self.api(kind, namespace);
        let mut query = query.limit(OBJECTS_PER_PAGE);
        let mut objects = Vec::new();
        loop {
            let page = match api_server::call(api.list(&query)).await {
                Ok(page) => page,
                Err(error) => {
                    self.note(format!("list {}", kind.1), &error);
                    return None;
                }
            };
            for mut object in page.items {
                // These two are most of a node's size.
                object.metadata.managed_fields = None;
                if let Some(images) = object.data.pointer_mut("/status/images") {
                    images.take();
                }
                objects.push(object);
            }
            match page.metadata.continue_ {
                Some(token) if !token.is_empty() => query = query.continue_token(&token),
                _ => return Some(objects),
            }
        }
    }

    pub async fn get(&mut self, kind: Kind, namespace: Option<&str>, name: &str) -> Lookup {
        if !api_server::is_object_name(name) {
            return Lookup::Missing;
        }
        match api_server::call(self.api(kind, namespace).get(name)).await {
            Ok(object) => Lookup::Found(object.into()),
            Err(error) if is_not_found(&error) => Lookup::Missing,
            Err(error) => {
                self.note(format!("read {name} among the {}", kind.1), &error);
                Lookup::Unknown
            }
        }
    }

    /// Has the API server admit a pod without storing it. Returns the refusal if that has the
    /// words `expected`, and notes any other.
    pub async fn refusal_of(
        &mut self,
        namespace: &str,
        pod: &Pod,
        expected: &str,
    ) -> Option<String> {
        let api = Api::namespaced(self.kube.clone(), namespace);
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let error = api_server::call(api.create(&dry_run, pod)).await.err()?;
        if error.to_string().contains(expected) {
            return Some(error.to_string());
        }
        self.note("try a pod in a dry run".into(), &error);
        None
    }

    fn api(&self, Kind(api_version, plural): Kind, namespace: Option<&str>) -> Api<DynamicObject> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource {
            group: group.into(),
            version: version.into(),
            api_version: api_version.into(),
            kind: String::new(),
            plural: plural.into(),
        };
        match namespace {
            Some(namespace) => Api::namespaced_with(self.kube.clone(), namespace, &resource),
            None => Api::all_with(self.kube.clone(), &resource),
        }
    }

    fn note(&mut self, action: String, error: &CallError) {
        let failure = format!("The check cannot {action}: {}", one_line(&error.to_string()));
        if !self.failures.contains(&failure) {
            self.failures.push(failure);
        }
    }
}

fn is_not_found(error: &CallError) -> bool {
    matches!(error, CallError::Refused(status) if status.code == 404)
}

/// The last line of a message or a log, short enough for a report and safe for a terminal.
pub fn one_line(text: &str) -> String {
    const MAX_CHARS: usize = 500;
    let line = text.trim().lines().next_back().unwrap_or_default();
    line.chars().filter(|c| !c.is_control()).take(MAX_CHARS).collect()
}

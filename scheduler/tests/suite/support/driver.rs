//! The core on a fake clock, with its invariants checked after every command.

use std::sync::Arc;
use std::time::Duration;

use tightknit_scheduler::cluster::{
    Allocation, AllocationId, AllocationSpec, Cluster, Command, Conditions, Event, NodeAdmission,
    NodeName, NodeSettings, Queues, Refusal, Report, State,
};
use tightknit_scheduler::resources::{Amounts, Slice};
use tightknit_topology::{Domains, Topology};

#[derive(Default)]
pub struct Driver {
    pub cluster: Cluster,
    pub now: Duration,
    pub stored: Vec<Event>,
    /// Set where the checks would take too long, or the pending queue is not yet served.
    pub is_unchecked: bool,
}

pub fn id(name: &str) -> AllocationId {
    name.to_owned().into()
}

pub fn spec(gpus: usize, change: impl FnOnce(&mut AllocationSpec)) -> AllocationSpec {
    let mut spec = AllocationSpec::new(gpus);
    change(&mut spec);
    spec
}

pub fn gang(containers: usize, gpus: usize) -> AllocationSpec {
    spec(gpus, |spec| spec.containers = containers)
}

/// A spec from its stored fields, as in `"gpus": 2, "wait": true`.
pub fn asks(fields: &str) -> AllocationSpec {
    let mut all = serde_json::to_value(AllocationSpec::new(1)).unwrap();
    let given: serde_json::Map<_, _> = serde_json::from_str(&format!("{{{fields}}}")).unwrap();
    all.as_object_mut().unwrap().extend(given);
    serde_json::from_value(all).unwrap()
}

pub fn amounts(cores: u64, host_memory_mib: u64) -> Amounts {
    Amounts { millicpus: 1000 * cores, host_memory_mib }
}

/// One container of some GPUs and cores.
pub fn with_cores(gpus: usize, cores: u64) -> AllocationSpec {
    spec(gpus, |spec| spec.amounts = amounts(cores, 0))
}

pub fn sliced(slice: Slice) -> AllocationSpec {
    spec(1, |spec| spec.slice = Some(slice))
}

pub fn fraction(thousandths: u16) -> AllocationSpec {
    sliced(Slice::Thousandths(thousandths))
}

pub fn waiting(spec: AllocationSpec) -> AllocationSpec {
    AllocationSpec { wait: true, ..spec }
}

pub fn conditions(change: impl FnOnce(&mut Conditions)) -> Option<Arc<Conditions>> {
    let mut conditions = Conditions::default();
    change(&mut conditions);
    Some(Arc::new(conditions))
}

impl Driver {
    /// With nodes of these names, all alike.
    pub fn with(names: &str, topology: &Topology) -> Self {
        let mut driver = Self::default();
        for name in names.split(' ') {
            driver.register(name, topology.clone()).unwrap();
        }
        driver
    }

    pub fn send(&mut self, command: Command) -> Result<(), Refusal> {
        let mut steps = 0;
        self.cluster.handle(command, self.now, |_, event| {
            steps += 1;
            assert!(steps < 10_000, "serving does not come to rest: {event:?}");
            self.stored.push(event.clone());
        })?;
        if !self.is_unchecked {
            self.cluster.check().unwrap();
            if let Err(problem) = self.cluster.check_indexes(self.now) {
                panic!("{problem}, in\n{}", self.describe());
            }
        }
        Ok(())
    }

    pub fn register(&mut self, name: &str, topology: Topology) -> Result<(), Refusal> {
        self.send(Command::Register(NodeName::new(name)?, Arc::new(topology)))
    }

    pub fn configure(&mut self, name: &str, change: impl FnOnce(&mut NodeSettings)) {
        let name = NodeName::new(name).unwrap();
        let mut settings = self.cluster.node(&name).unwrap().settings.clone();
        change(&mut settings);
        self.send(Command::Configure(name, settings)).unwrap();
    }

    /// Gives some nodes their cores and memory.
    pub fn equip(&mut self, names: &str, amounts: Amounts) {
        for name in names.split(' ') {
            self.configure(name, |settings| settings.amounts = amounts);
        }
    }

    /// Allocates, and gives the place as [`Self::place`] does. It is empty if the request waits.
    pub fn put(&mut self, name: &str, spec: AllocationSpec) -> String {
        self.allocate(name, spec).unwrap();
        self.place(name)
    }

    pub fn refusal_of(&mut self, spec: AllocationSpec) -> String {
        self.allocate("refused", spec).unwrap_err().to_string()
    }

    pub fn admit(&mut self, name: &str, admission: NodeAdmission) {
        self.configure(name, |settings| settings.admission = admission);
    }

    /// An agent's report, made after it has heard of the latest release epoch.
    pub fn report(&mut self, name: &str, change: impl FnOnce(&mut Report)) -> Result<(), Refusal> {
        let name = NodeName::new(name)?;
        let release_epoch = self.cluster.node(&name).map_or(0, |node| node.health.release_epoch);
        let mut report = Report { release_epoch, ..Report::default() };
        change(&mut report);
        self.send(Command::Report(name, report))
    }

    pub fn queues(&mut self, yaml: &str) -> Result<(), Refusal> {
        self.send(Command::SetQueues(Arc::new(Queues::parse(yaml.as_bytes()).unwrap())))
    }

    pub fn domains(&mut self, text: &str) -> Result<(), Refusal> {
        self.send(Command::SetDomains(Some(Arc::new(Domains::parse(text.as_bytes()).unwrap().0))))
    }

    pub fn allocate(&mut self, name: &str, spec: AllocationSpec) -> Result<Allocation, Refusal> {
        self.send(Command::Allocate(id(name), spec))?;
        Ok(self.get(name).clone())
    }

    /// Allocates by [`asks`], and gives the state.
    pub fn ask(&mut self, name: &str, fields: &str) -> State {
        self.allocate(name, asks(fields)).unwrap().state
    }

    pub fn refusal(&mut self, fields: &str) -> String {
        self.allocate("refused", asks(fields)).unwrap_err().to_string()
    }

    pub fn release(&mut self, name: &str) {
        self.send(Command::Release(id(name))).unwrap();
    }

    pub fn get(&self, name: &str) -> &Allocation {
        self.cluster.allocation(&id(name)).unwrap()
    }

    pub fn state(&self, name: &str) -> State {
        self.get(name).state
    }

    /// As in `a:0,1 b:4,5`.
    pub fn place(&self, name: &str) -> String {
        Vec::from_iter(
            self.get(name).containers.iter().map(|each| format!("{}:{}", each.node, each.gpus)),
        )
        .join(" ")
    }

    pub fn reason(&self, name: &str) -> String {
        self.cluster.explain_wait(self.get(name), self.now).unwrap().reason
    }

    /// The nodes and live allocations, a line each.
    pub fn describe(&self) -> String {
        let nodes = self.cluster.nodes_from(None).map(|node| {
            format!("{} {:?} {:?}\n", node.name, node.settings.admission, node.holders)
        });
        let jobs = self.cluster.live_from(0).map(|job| {
            let spec = serde_json::to_string(&job.spec).unwrap();
            format!(
                "{} {} {spec} {:?}\n",
                job.id,
                job.state,
                self.cluster.explain_wait(job, self.now)
            )
        });
        nodes.chain(jobs).collect()
    }

    /// The live allocations that have notice, oldest first.
    pub fn noticed(&self) -> String {
        let noticed = self.cluster.live_from(0).filter(|allocation| allocation.notice.is_some());
        Vec::from_iter(noticed.map(|allocation| allocation.id.to_string())).join(" ")
    }

    pub fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.send(Command::Tick).unwrap();
        while self.cluster.poll_deadline().is_some_and(|due| due <= self.now) {
            self.send(Command::Tick).unwrap();
        }
    }

    /// Lets time pass in which the service takes no command.
    pub fn pause(&mut self, seconds: u64) {
        let pause = Duration::from_secs(seconds);
        self.now += pause;
        self.send(Command::Postpone(pause)).unwrap();
    }

    pub fn restart(&mut self, downtime_seconds: u64) {
        self.cluster = Cluster::default();
        for event in self.stored.iter().filter(|event| {
            !matches!(
                event,
                Event::Lease(..)
                    | Event::Plan(_)
                    | Event::Heartbeat(..)
                    | Event::Utilization(..)
                    | Event::Postponed(_)
            )
        }) {
            self.cluster.apply(event.clone());
        }
        // The pending queue has caught up with the recovered nodes only once it has resumed.
        let was_unchecked = std::mem::replace(&mut self.is_unchecked, true);
        self.pause(downtime_seconds);
        self.is_unchecked = was_unchecked;
        self.send(Command::Resume).unwrap();
    }
}

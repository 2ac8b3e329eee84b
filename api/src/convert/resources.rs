//! Converts cores, memory and slices of GPUs, and tells a container its share in variables.

use tightknit_client::{self as wire, Decimal, env};
use tightknit_scheduler::cluster::{AllocationSpec, Container, InstanceStatus, NodeStatus};
use tightknit_scheduler::resources::{Amounts, GpuShare, MILLI, Slice};

use crate::problem::Problem;

/// The amounts of a request, a report or a change to a node.
pub(super) fn amounts(cpus: Option<Decimal>, memory_mib: Option<u64>) -> Result<Amounts, Problem> {
    let cpus = cpus.unwrap_or_default();
    let millicpus = Amounts::millicpus_of(cpus.get())
        .ok_or_else(|| Problem::invalid(format!("`cpus` is {cpus}; it cannot be negative")))?;
    Ok(Amounts { millicpus, host_memory_mib: memory_mib.unwrap_or(0) })
}

/// The part of a GPU that a request asks for, if it asks for one.
pub(super) fn slice(request: &wire::AllocationRequest) -> Result<Option<Slice>, Problem> {
    match (request.gpu_fraction, request.gpu_memory_mib, &request.mig) {
        (None, None, None) => Ok(None),
        (Some(fraction), None, None) => match Slice::of_fraction(fraction.get()) {
            Some(slice) => Ok(Some(slice)),
            None => Err(Problem::invalid(format!(
                "`gpu_fraction` is {fraction}; give a number over 0 and under 1, \
                 or leave it out for whole GPUs"
            ))),
        },
        (None, Some(memory_mib), None) => Ok(Some(Slice::MemoryMib(memory_mib))),
        (None, None, Some(profile)) => Ok(Some(Slice::Mig(profile.as_str().into()))),
        _ => Err(Problem::invalid("give only one of `gpu_fraction`, `gpu_memory_mib` and `mig`")),
    }
}

/// The cores of some amounts, unless they are none or unknown.
pub(super) fn cpus(amounts: Amounts) -> Option<Decimal> {
    (amounts.millicpus > 0).then(|| Decimal::from_thousandths(amounts.millicpus))
}

/// The memory of some amounts, unless it is none or unknown.
pub(super) fn host_memory_mib(amounts: Amounts) -> Option<u64> {
    (amounts.host_memory_mib > 0).then_some(amounts.host_memory_mib)
}

fn fraction(share: GpuShare) -> Decimal {
    Decimal::from_thousandths(share.thousandths() as u64)
}

pub(super) fn add_to_allocation(view: &mut wire::Allocation, spec: &AllocationSpec) {
    view.cpus = cpus(spec.amounts);
    view.host_memory_mib = host_memory_mib(spec.amounts);
    (view.gpu_fraction, view.gpu_memory_mib, view.mig) = slice_fields(spec);
}

pub(super) fn add_to_job(view: &mut wire::Job, spec: &AllocationSpec) {
    (view.gpu_fraction, view.gpu_memory_mib, view.mig) = slice_fields(spec);
}

/// A request's `gpu_fraction`, `gpu_memory_mib` and `mig`, of which at most one is set.
fn slice_fields(spec: &AllocationSpec) -> (Option<Decimal>, Option<u32>, Option<String>) {
    match &spec.slice {
        Some(Slice::Thousandths(thousandths)) => {
            (Some(Decimal::from_thousandths((*thousandths).into())), None, None)
        }
        Some(Slice::MemoryMib(memory_mib)) => (None, Some(*memory_mib), None),
        Some(Slice::Mig(profile)) => (None, None, Some(profile.to_string())),
        None => (None, None, None),
    }
}

pub(super) fn add_to_container(
    view: &mut wire::Container,
    container: &Container,
    spec: &AllocationSpec,
) {
    view.cpus = cpus(spec.amounts);
    view.host_memory_mib = host_memory_mib(spec.amounts);
    let Some(slice) = &container.slice else { return };
    view.gpu_memory_mib = slice.memory_mib;
    match &slice.mig_uuid {
        Some(uuid) => view.mig_uuid = Some(uuid.to_string()),
        None => view.gpu_fraction = Some(fraction(slice.share)),
    }
}

pub(super) fn add_to_node(view: &mut wire::Node, node: &NodeStatus) {
    let free = node.amounts() - node.booked_amounts();
    view.cpus = cpus(node.amounts());
    view.free_cpus = view.cpus.map(|_| Decimal::from_thousandths(free.millicpus));
    view.host_memory_mib = host_memory_mib(node.amounts());
    view.free_host_memory_mib = view.host_memory_mib.map(|_| free.host_memory_mib);
    for (gpu, booked) in node.fractions() {
        let mut sliced = wire::SlicedGpu::default();
        sliced.gpu = gpu;
        // It is rounded up, since three thirds of a GPU are a billionth short of it.
        let left = (GpuShare::WHOLE - booked).thousandths();
        sliced.booked = Decimal::from_thousandths((MILLI - left) as u64);
        view.sliced.push(sliced);
    }
    view.mig_instances = node.mig_instances().map(mig_instance).collect();
}

fn mig_instance(instance: InstanceStatus) -> wire::MigInstance {
    let mut view = wire::MigInstance::default();
    view.gpu = instance.gpu;
    view.profile = instance.profile.into();
    view.uuid = instance.uuid.into();
    view.memory_mib = instance.memory_mib;
    view.allocation = instance.holder.map(ToString::to_string);
    view.fault = instance.fault.map(String::from);
    view.busy = instance.is_busy;
    view.held_back = instance.is_held_back;
    view
}

/// The variables that tell a container what it has booked.
pub(super) fn variables(container: &wire::Container) -> Vec<(&'static str, String)> {
    let mut variables = Vec::new();
    variables.extend(container.cpus.map(|cpus| (env::CPUS, cpus.to_string())));
    variables.extend(container.host_memory_mib.map(|mib| (env::HOST_MEMORY_MIB, mib.to_string())));
    variables.extend(container.gpu_memory_mib.map(|mib| (env::GPU_MEMORY_MIB, mib.to_string())));
    let Some(fraction) = container.gpu_fraction else { return variables };
    variables.push((env::GPU_FRACTION, fraction.to_string()));
    // JAX would otherwise take three quarters of the GPU at its start.
    variables.push((env::JAX_MEMORY_FRACTION, fraction.to_string()));
    // These two hold only where an MPS daemon runs. The container's GPU is its device 0.
    let percent = ((fraction.get() * 1000.0).round() as u64).div_ceil(10);
    variables.push(("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percent.to_string()));
    if let Some(memory_mib) = container.gpu_memory_mib {
        variables.push(("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", format!("0={memory_mib}M")));
    }
    variables
}

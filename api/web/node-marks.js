// Decides what the picture of a registered node writes on each GPU.

const TONES = 8;
const WITHHELD_LABELS = { mig: "MIG mode", time_sliced: "time-sliced" };

/**
 * The tone follows from a holder's first GPU, so it stays while others come and go. Past eight GPUs
 * the tones are shifted, so that GPU0 and GPU8 differ.
 */
export function holderTone([firstGpu]) {
  const shifted = firstGpu + Math.floor(firstGpu / TONES);
  return `holder-${shifted % TONES}`;
}

/** A later mark replaces an earlier one. */
export function marksOf(node, topology, allocations, faults) {
  const marks = [...unheldMarks(node, topology), ...heldMarks(node, allocations)];
  const markOn = (gpu) => marks.findLast((mark) => mark.gpus.includes(gpu));
  const idle = (node.idle ?? []).map((gpu) => ({ ...markOn(gpu), gpus: [gpu], warning: "idle" }));
  const isSilent = node.agent === "silent";
  const silent = marks.filter((mark) => isSilent && mark.isHeld).map((mark) => ({ ...mark, warning: "silent" }));
  const faulty = faults.map(({ gpu }) => {
    const mark = markOn(gpu);
    const text = mark?.isHeld ? { label: mark.label, warning: "✕ faulty" } : { label: "✕ faulty" };
    return { ...text, gpus: [gpu], tone: "faulty" };
  });
  return [...marks, ...idle, ...silent, ...faulty];
}

function unheldMarks(node, topology) {
  const withheld = topology.gpus.filter((gpu) => gpu.withheld);
  const withheldMark = (gpu) => ({
    gpus: [gpu.index],
    label: WITHHELD_LABELS[gpu.withheld] ?? "withheld",
    tone: "closed",
  });
  return [
    ...withheld.map(withheldMark),
    { gpus: node.free, ...unusedMark(node) },
    { gpus: node.reserved, label: "reserved", tone: "reserved" },
    { gpus: node.busy, label: "in use", tone: "closed", isHeld: true },
    { gpus: node.held_back, label: "held back", tone: "closed" },
  ];
}

function unusedMark({ agent, state, unconfirmed }) {
  if (agent === "silent") return { label: "silent", tone: "closed" };
  if (state !== "open" || unconfirmed) return { label: "closed", tone: "closed" };
  return { label: "free", tone: "free" };
}

function heldMarks(node, allocations) {
  const held = (gpus, label) => ({ gpus, label, tone: holderTone(gpus), isHeld: true, isSet: true });
  // Ids start with the time, so it is their ends that differ.
  const nameOf = ({ id, job }) => (job ? `job ${job}` : `…${id.slice(-6)}`);
  const migGpus = [...Map.groupBy(node.mig_instances ?? [], (instance) => instance.gpu)];
  const migMark = ([gpu, instances]) => {
    const granted = instances.filter((instance) => instance.allocation);
    return held([gpu], `MIG ${granted.length} of ${instances.length}`);
  };
  return [
    ...Object.entries(node.allocations).map(([id, gpus]) =>
      held(gpus, nameOf(allocations.find((each) => each.id === id) ?? { id })),
    ),
    ...(node.sliced ?? []).map(({ gpu, booked }) => held([gpu], `${Math.round(100 * booked)}% booked`)),
    ...migGpus.map(migMark),
    ...node.tenants.map((tenant) => held(tenant.gpus, tenant.name)),
  ];
}

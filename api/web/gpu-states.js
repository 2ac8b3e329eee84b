// The states that a GPU is shown in, as `GET /v1/overview?detailed=true` names them.

import { el } from "./dom.js";

/** Each state with its meaning, in the order in which they are shown. */
export const GPU_STATES = {
  free: "on unused nodes",
  stranded: "free, on partly used nodes",
  reserved: "kept for a waiting job",
  busy: "held by a job or process",
  idle: "held, but doing no work",
  sliced: "in fractions or MIG instances",
  faulty: "reported faulty, or lost",
  silent: "its agent does not report",
  closed: "takes no jobs, as when cordoned",
};

export const swatch = (state, title) => el("i.swatch", { "data-state": state, title });

// Asks for a token, at a service that has them.

import { reload } from "../address.js";
import { el } from "../dom.js";
import { field, question } from "../forms.js";
import { heading } from "../parts.js";
import { caller, identify, mayRead, setToken } from "../service.js";

export function signIn() {
  const output = el("div");
  const token = el("input", { type: "password", name: "token", required: true, autofocus: true, autocomplete: "off" });
  const help = el(
    "p.quiet",
    "An operator makes one with ",
    el("code", "tightknit token"),
    ". It is kept until this tab is closed.",
  );
  return el(
    "div.narrow",
    heading("Sign in"),
    question(output, tryToken, field("Token", token), help, el("button.primary", "Sign in")),
    output,
  );
}

async function tryToken({ token = "" }) {
  // A header can carry nothing else.
  if (!/^[!-~]{1,8192}$/.test(token.trim()))
    throw new Error("a token is one word of at most 8,192 ASCII characters; copy it again");
  setToken(token.trim());
  await identify();
  if (mayRead()) return reload();
  const cause = caller.role
    ? `a ${caller.role}'s token may not read the cluster`
    : "the service does not know this token";
  setToken(null);
  throw new Error(`${cause}; ask an operator for a reader's, user's or admin's`);
}

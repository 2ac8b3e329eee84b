// Asks for a token, at a service that has them.

import { mayRead } from "../caller.js";
import { el } from "../dom.js";
import { field, question } from "../forms.js";
import { heading } from "../parts.js";
import { call } from "../service.js";
import { setToken } from "../token.js";

/** What an HTTP header can carry. */
const TOKEN_SHAPE = /^[!-~]{1,8192}$/;

/** `reason` says why the visitor was signed out, if that was not the visitor's own doing. */
export function signIn(reason) {
  const output = el("div", reason && el("p.failure", { role: "alert" }, reason));
  const input = el("input", { type: "password", name: "token", required: true, autofocus: true, autocomplete: "off" });
  const help = el(
    "p.quiet",
    "An operator makes one with ",
    el("code", "tightknit token"),
    ". It is kept until you close this page's last tab.",
  );
  const form = question(output, tryToken, field("Token", input), help, el("button.primary", "Sign in"));
  return el("div.narrow", heading("Sign in"), output, form);
}

async function tryToken({ token = "" }) {
  const bearer = token.trim();
  if (!TOKEN_SHAPE.test(bearer))
    throw new Error("a token is one word of at most 8,192 ASCII characters; copy it again");
  const identity = await call("GET", "caller", undefined, { bearer });
  if (!mayRead(identity)) {
    const cause = identity.role
      ? `a ${identity.role}'s token may not read the cluster`
      : "the service does not know this token";
    throw new Error(`${cause}; ask an operator for a reader's, user's or admin's token`);
  }
  setToken(bearer);
}

// Who the visitor is, and what the visitor's role allows.

import { REVOKED, get } from "./service.js";
import { askOtherTabs, setToken, token } from "./token.js";

const NOBODY = { name: null, role: null, queues: [] };

/** As `identify` last found them. At a service without tokens, everyone is an admin without a name. */
export const caller = { ...NOBODY };

let hasAskedOtherTabs = false;

export async function identify() {
  const usedToken = token();
  const identity = await get("caller");
  if (usedToken !== token()) return;
  Object.assign(caller, NOBODY, identity);
  if (mayRead()) return;
  if (usedToken) {
    setToken(null, REVOKED);
  } else if (!hasAskedOtherTabs) {
    hasAskedOtherTabs = true;
    await askOtherTabs();
  }
}

export function forgetCaller() {
  Object.assign(caller, NOBODY);
}

export const mayRead = ({ role } = caller) => ["reader", "user", "admin"].includes(role);

/** Whether the visitor may cancel or release what belongs to this user, and read its output. */
export const mayControl = (user) => caller.role === "admin" || (caller.role === "user" && caller.name === user);

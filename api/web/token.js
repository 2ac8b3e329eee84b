// Keeps the visitor's token in session storage, so that it is gone once the last tab is closed.
//
// Session storage belongs to one tab. So the page's tabs tell each other when one signs in or out,
// and a new tab asks the others for the token. Only pages of the same origin can hear them.

const KEY = "tightknit-token";
/** How long a new tab waits for an answer before it shows the sign-in form. A later answer still counts. */
const ANSWER_MS = 300;

const otherTabs = new BroadcastChannel(`tightknit ${location.pathname}`);

export const token = () => sessionStorage.getItem(KEY);

/** Signs all tabs in, or with null out. `reason` is shown above the sign-in form. */
export function setToken(value, reason = null) {
  otherTabs.postMessage({ kind: "token", value, reason });
  store(value, reason);
}

/** Resolves when this tab has a token, or no other tab has answered in time. */
export function askOtherTabs() {
  if (token()) return Promise.resolve();
  otherTabs.postMessage({ kind: "question" });
  return new Promise((resolve) => {
    addEventListener("tokenchange", resolve, { once: true });
    setTimeout(resolve, ANSWER_MS);
  });
}

function store(value, reason) {
  if (value) sessionStorage.setItem(KEY, value);
  else sessionStorage.removeItem(KEY);
  dispatchEvent(new CustomEvent("tokenchange", { detail: { reason } }));
}

otherTabs.onmessage = ({ data }) => {
  if (data.kind === "question" && token()) otherTabs.postMessage({ kind: "token", value: token() });
  if (data.kind === "token" && data.value !== token()) store(data.value, data.reason);
};

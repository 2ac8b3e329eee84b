// Makes elements, and brings shown ones up to date. Strings only ever become text or attribute values.

/** `el("a.button", {href}, "text")`. Attributes are optional; children that are false, null or empty are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (isPresent(value) || value === "") setAttribute(element, name, value === true ? "" : value);
  }
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

const isPresent = (value) => ![false, null, undefined, ""].includes(value);

function setAttribute(element, name, value) {
  // The security policy refuses the attribute, but not the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/**
 * Changes only what differs, so that focus, selection and scrolling outlast an update. An element with
 * a `data-key` stays with its key, so a row's button never comes to mean another row.
 */
export function update(parent, ...children) {
  updateChildren(parent, el("div", children));
}

function updateChildren(shown, wanted) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const spare = Map.groupBy(shown.childNodes, identity);
  const children = [...wanted.childNodes].map((node) => {
    const old = spare.get(identity(node))?.shift();
    return old ? updated(old, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = shown.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else shown.insertBefore(child, next);
  }
}

function updated(shown, wanted) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== wanted.data) shown.data = wanted.data;
    return shown;
  }
  const { value } = wanted;
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) setAttribute(shown, name, value);
  }
  for (const handler of ["onclick", "oninput", "onchange", "onsubmit"]) shown[handler] = wanted[handler];
  updateChildren(shown, wanted);
  const isBeingTyped = shown.matches("input:focus");
  if (shown.matches("input, select") && !isBeingTyped && shown.value !== value) shown.value = value;
  if (shown.type === "checkbox") shown.checked = wanted.checked;
  return shown;
}

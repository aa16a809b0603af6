// Preserves unsubmitted form input when a region is replaced.
const CONTROL_SELECTOR = "input, select, textarea";
const editedControls = new WeakSet();

document.addEventListener("input", ({ target }) => editedControls.add(target), { capture: true });
// The server renders the submitted values of a GET form, but not those of a POST form.
document.addEventListener("formdata", ({ target: form }) => {
  if (form.matches("[method=post]")) return;
  for (const control of form.elements) editedControls.delete(control);
});

export function copyEdits(oldRegion, newRegion) {
  for (const control of oldRegion.querySelectorAll(CONTROL_SELECTOR)) {
    const replacement = editedControls.has(control) && findReplacement(control, newRegion);
    if (!replacement || control.type === "file") continue;
    if (isCheckable(control)) replacement.checked = control.checked;
    else if (acceptsValue(replacement, control.value)) replacement.value = control.value;
    if (typeof control.selectionStart === "number") {
      replacement.setSelectionRange(control.selectionStart, control.selectionEnd);
    }
    editedControls.add(replacement);
  }
}

// Returns the element in the new `region` that corresponds to `element`, if any.
export function findReplacement(element, region) {
  if (!element.matches(CONTROL_SELECTOR)) return element.id ? document.getElementById(element.id) : null;
  const key = getControlKey(element);
  return [...region.querySelectorAll(CONTROL_SELECTOR)].find((other) => getControlKey(other) === key);
}

function getControlKey(control) {
  // Only a form inside the region counts, because a detached region has no enclosing form.
  const action = control.closest("[data-region] form[action]")?.getAttribute("action");
  const identity = isCheckable(control) ? control.value : control.id;
  return JSON.stringify([action, control.type, control.name, identity]);
}

function isCheckable(control) {
  return control.type === "checkbox" || control.type === "radio";
}

function acceptsValue(control, value) {
  return !control.options || [...control.options].some((option) => option.value === value);
}

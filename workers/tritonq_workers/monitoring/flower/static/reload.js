// For the pages that the server renders: swaps in the part that changes.

import { poll, request } from "./poll.js";

// The form's token differs in every copy of a page, and every copy's token stays good.
const content = (element) => element.innerHTML.replace(/name="_xsrf" value="[^"]*"/, "");

poll(async () => {
  const response = await request(location.pathname + location.search);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  if (!fresh) throw new Error(`Flower answered with status ${response.status}`);
  if (response.status === 503) throw new Error(fresh.textContent.trim());

  const shown = document.getElementById("live");
  const selecting = !getSelection().isCollapsed && shown.contains(getSelection().anchorNode);
  // Rows must not move under a pointer that is about to pick one.
  if (selecting || shown.querySelector("tbody a:hover, :active")) return true;
  if (content(shown) === content(fresh)) return;
  const focused = shown.querySelector(":focus");
  shown.replaceWith(fresh);
  const twin = (each) => each.id === focused.id && each.href === focused.href;
  if (focused) [...fresh.querySelectorAll("a, button")].find(twin)?.focus({ preventScroll: true });
});

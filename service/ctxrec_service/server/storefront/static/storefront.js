// The shop's pages. `ctxrec` is the page script, which index.html loads from the service.

const ROW_LENGTH = 6;
const items = new Map(
  JSON.parse(document.querySelector("#catalogue").textContent).map((item) => [item.item_id, item]),
);
const departments = [...new Set(items.values().map((item) => item.categories[0]))];
const query = new URLSearchParams(location.search);
const main = document.querySelector("main");
const context = { device: matchMedia("(pointer: coarse)").matches ? "mobile" : "desktop" };

const formatPrice = (price) => price.toLocaleString("en", { style: "currency", currency: "EUR" });
const readCart = () => JSON.parse(localStorage.getItem("cart") ?? "[]");
const cloneTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const track = (type, itemId, fields) => ctxrec.track(type, itemId, { context, ...fields });

function writeCart(itemIds) {
  localStorage.setItem("cart", JSON.stringify([...new Set(itemIds)]));
}

function renderItem(templateId, itemId) {
  const { title, categories, attributes } = items.get(itemId);
  const element = cloneTemplate(templateId);
  element.style.setProperty("--hue", departments.indexOf(categories[0]) * 150);
  element.querySelector(".title").textContent = title;
  element.querySelector(".price").textContent = formatPrice(attributes.price);
  element.querySelector(".picture")?.append(categories[0]);
  const link = element.closest("a") ?? element.querySelector("a");
  if (link) link.href = `?${new URLSearchParams({ item: itemId })}`;
  return element;
}

// Appends a row, fills it when `listPromise` resolves, and reports its impressions and clicks.
async function renderRow(heading, scenario, listPromise) {
  const row = main.appendChild(cloneTemplate("row"));
  row.dataset.scenario = row.querySelector("code").textContent = scenario;
  row.querySelector("span").textContent = heading;
  const cards = row.querySelector(".cards");
  try {
    const list = await listPromise;
    for (const { item_id } of list.items.filter((item) => items.has(item.item_id))) {
      ctxrec.observe(cards.appendChild(renderItem("card", item_id)), list, item_id);
    }
    row.hidden = !cards.children.length;
  } catch (error) {
    cards.replaceWith(`This row is unavailable (${error.message}).`);
  }
}

function renderUserRow(heading, scenario) {
  renderRow(heading, scenario, ctxrec.recommend({ scenario, context, n: ROW_LENGTH }));
}

function renderItemRow(heading, scenario, itemIds) {
  renderRow(heading, scenario, ctxrec.similar(itemIds, { scenario, context, n: ROW_LENGTH }));
}

function renderHome() {
  renderUserRow("Picked for you", "home");
  renderUserRow("Trending now", "trending");
}

function renderDepartment(name) {
  const itemIds = [...items.keys()].filter((id) => items.get(id).categories[0] === name);
  renderRow(`All ${name}, in your order`, "department", ctxrec.rerank(itemIds, { scenario: "department", context }));
}

function renderProduct(itemId) {
  const product = main.appendChild(renderItem("product", itemId));
  product.querySelector("button").addEventListener("click", async () => {
    writeCart([...readCart(), itemId]);
    await track("add_to_cart", itemId).catch(console.warn);
    location.search = "page=cart";
  });
  track("view", itemId).catch(console.warn);
  renderItemRow("Similar products", "product", itemId);
  renderItemRow("Often bought together", "bought_together", itemId);
}

function renderCart() {
  const basket = main.appendChild(cloneTemplate("basket"));
  const cart = readCart();
  const getPrice = (itemId) => items.get(itemId).attributes.price;
  for (const itemId of cart) {
    const line = basket.querySelector("ul").appendChild(renderItem("line", itemId));
    line.querySelector("button").addEventListener("click", () => {
      writeCart(cart.filter((id) => id !== itemId));
      track("remove_from_cart", itemId).catch(console.warn);
      location.reload();
    });
  }
  const total = cart.reduce((sum, itemId) => sum + getPrice(itemId), 0);
  basket.querySelector("p").textContent = cart.length ? `Total: ${formatPrice(total)}` : "It is empty.";
  const buyButton = basket.querySelector(".primary");
  buyButton.hidden = !cart.length;
  buyButton.addEventListener("click", async () => {
    // A real shop posts purchases from its server, where they cannot be forged.
    buyButton.disabled = true;
    const order_id = crypto.randomUUID();
    await Promise.allSettled(cart.map((id) => track("purchase", id, { order_id, value: getPrice(id) })));
    writeCart([]);
    location.search = "";
  });
  if (cart.length) renderItemRow("Goes with your cart", "cart", cart);
  else renderUserRow("Picked for you", "home");
}

for (const name of departments) {
  const link = Object.assign(document.createElement("a"), { href: `?department=${name}`, textContent: name });
  if (name === query.get("department")) link.ariaCurrent = "page";
  document.querySelector("nav").append(link);
}
document.querySelector("#cart").append(` (${readCart().length})`);
document.querySelector("#reset").addEventListener("click", () => {
  ctxrec.reset();
  writeCart([]);
  location.assign("/");
});
// A page from the back/forward cache would show rows from before the latest clicks.
addEventListener("pageshow", (event) => event.persisted && location.reload());

if (items.has(query.get("item"))) renderProduct(query.get("item"));
else if (departments.includes(query.get("department"))) renderDepartment(query.get("department"));
else if (query.get("page") === "cart") renderCart();
else renderHome();

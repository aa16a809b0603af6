// The page script: keeps a visitor id, fetches lists, and reports impressions and clicks.
// <script src="https://HOST/ctxrec.js" data-key="PUBLIC KEY" data-user-token="optional"></script>
(() => {
  "use strict";

  const DAY_MS = 86_400_000;
  const TOKEN_RENEWAL_MS = DAY_MS;
  const ATTRIBUTION_MS = 7 * DAY_MS;
  const MAX_ATTRIBUTED_ITEMS = 100;
  const IMPRESSION_DELAY_MS = 500;
  const MAX_BATCH_EVENTS = 100;
  const MAX_WRITE_WAIT_MS = 1_000;
  const TIMEOUT_MS = 10_000;

  const script = document.currentScript;
  const storageKey = `ctxrec:${new URL(".", script.src)}:${script.dataset.storage ?? ""}`;
  const pendingWrites = new Set();
  const impressions = [];
  const reportedImpressions = new Set();
  let user = parseUserToken(script.dataset.userToken);
  let visitorRequest = null;
  let memoryState = {}; // used where localStorage is blocked

  function readState() {
    try {
      return JSON.parse(localStorage.getItem(storageKey)) ?? {};
    } catch {
      return memoryState;
    }
  }

  function updateState(fields) {
    memoryState = { ...readState(), ...fields };
    try {
      localStorage.setItem(storageKey, JSON.stringify(memoryState));
    } catch {
      // The visitor lasts as long as the page.
    }
  }

  function parseUserToken(token) {
    if (!token) return null;
    const payload = atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    const bytes = Uint8Array.from(payload, (character) => character.charCodeAt(0));
    return { user_id: JSON.parse(new TextDecoder().decode(bytes)).sub, token };
  }

  async function post(path, body, token) {
    const headers = { Authorization: `Bearer ${script.dataset.key}`, "Content-Type": "application/json" };
    const response = await fetch(new URL(path, script.src), {
      method: "POST",
      headers: token ? { ...headers, "X-User-Token": token } : headers,
      body: JSON.stringify(body),
      keepalive: path === "interactions", // a click outlives its page
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.ok) return response.json();
    const { detail = response.statusText } = await response.json().catch(() => ({}));
    const message = `ctxrec: ${typeof detail === "string" ? detail : JSON.stringify(detail)}`;
    throw Object.assign(new Error(message), { status: response.status });
  }

  // Renews `token`, or gets a new visitor if it is missing or no longer valid.
  async function requestVisitor(token) {
    try {
      const visitor = { ...(await post("visitors", {}, token)), renewed: Date.now() };
      updateState({ visitor });
      return visitor;
    } catch (error) {
      if (token && error.status === 401) return requestVisitor();
      throw error;
    }
  }

  function refreshVisitor() {
    visitorRequest ??= requestVisitor(readState().visitor?.token).finally(() => (visitorRequest = null));
    return visitorRequest;
  }

  // Posts `createBody(userId)`. With a stored identity, the request starts synchronously.
  async function postAsUser(path, createBody) {
    const send = (identity) => post(path, createBody(identity.user_id), identity.token);
    if (user) return send(user);
    const { visitor } = readState();
    try {
      return await send(Date.now() - visitor?.renewed < TOKEN_RENEWAL_MS ? visitor : await refreshVisitor());
    } catch (error) {
      if (error.status !== 401) throw error;
      return send(await refreshVisitor());
    }
  }

  function postEvents(events) {
    const write = postAsUser("interactions", (user_id) => events.map((event) => ({ ...event, user_id })));
    const forget = () => pendingWrites.delete(write);
    pendingWrites.add(write);
    write.then(forget, forget);
    return write;
  }

  function flushImpressions() {
    while (impressions.length) postEvents(impressions.splice(0, MAX_BATCH_EVENTS)).catch(console.warn);
  }

  // Waits for pending events, so that the list reflects them.
  async function fetchList(path, request) {
    if (request.user_id === null) return post(path, request);
    const timeout = new Promise((resolve) => setTimeout(resolve, MAX_WRITE_WAIT_MS));
    await Promise.race([Promise.allSettled(pendingWrites), timeout]);
    return postAsUser(path, (user_id) => ({ ...request, user_id }));
  }

  function getRecommendationId(itemId) {
    const click = readState().clicks?.findLast((entry) => entry.itemId === String(itemId));
    return Date.now() - click?.time < ATTRIBUTION_MS ? click.recommendationId : null;
  }

  function track(eventType, itemId, fields = {}) {
    const event = { event_type: eventType, item_id: itemId, recommendation_id: getRecommendationId(itemId) };
    return postEvents([{ ...event, ...fields }]);
  }

  function observe(element, list, itemId) {
    const recommendationId = list.recommendation_id;
    const reportImpression = () => {
      observer.disconnect();
      const key = JSON.stringify([recommendationId, itemId]);
      if (reportedImpressions.has(key)) return;
      reportedImpressions.add(key);
      impressions.push({ event_type: "impression", item_id: itemId, recommendation_id: recommendationId });
      if (impressions.length === 1) setTimeout(flushImpressions, IMPRESSION_DELAY_MS);
    };
    const reportClick = (event) => {
      if (event.button > 1) return; // the context menu
      reportImpression();
      flushImpressions();
      const click = { itemId: String(itemId), recommendationId, time: Date.now() };
      updateState({ clicks: [...(readState().clicks ?? []), click].slice(-MAX_ATTRIBUTED_ITEMS) });
      track("click", itemId).catch(console.warn);
    };
    const observer = new IntersectionObserver(
      (entries) => entries.some((entry) => entry.intersectionRatio >= 0.5) && reportImpression(),
      { threshold: 0.5 },
    );
    observer.observe(element);
    element.addEventListener("click", reportClick);
    element.addEventListener("auxclick", reportClick);
  }

  function setUserToken(token) {
    flushImpressions();
    user = parseUserToken(token);
  }

  function reset() {
    setUserToken(null);
    updateState({ visitor: undefined, clicks: undefined });
  }

  document.addEventListener("visibilitychange", flushImpressions);

  window.ctxrec = {
    recommend: (request = {}) => fetchList("recommendations", request),
    similar: (itemIds, request = {}) => fetchList("similar", { ...request, item_ids: [itemIds].flat() }),
    rerank: (itemIds, request = {}) => fetchList("rerank", { ...request, item_ids: itemIds }),
    getVisitorId: () => readState().visitor?.user_id ?? null,
    getRecommendationId,
    observe,
    reset,
    setUserToken,
    track,
  };
})();

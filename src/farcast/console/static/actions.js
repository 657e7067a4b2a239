// What the buttons and forms do. Each gets the data around it, and returns what to say, or nothing if it was called off.

import { call } from "./api.js";
import { ask, element, prose, toast } from "./elements.js";
import { update } from "./live.js";

const dollars = (amount) =>
  amount.toLocaleString("en-US", { style: "currency", currency: "USD", maximumFractionDigits: 3 });
const list = (items) => element("ul", {}, ...items.map((item) => element("li", {}, item)));

const pathOf = (job, group) => (job ? `/jobs/${job}` : `/groups/${group}`);

async function post(path, body) {
  const answer = await call("POST", path, body);
  for (const notice of answer.notices ?? []) toast(notice, notice.startsWith("warning") ? "warning" : "");
  return answer;
}

/** Rents only what the user has seen the price of. */
async function spend(path, body = {}, agreed = 0) {
  try {
    return await post(path, { ...body, max_price_per_hour: agreed });
  } catch (error) {
    if (!error.plan) throw error;
    const { offers, warnings, restarts, times } = error.plan;
    const most = Math.max(...offers.map((offer) => offer.price_per_hour)) * times;
    const whole = (offer) => (offer.price_per_hour + offer.disk_price_per_hour + offer.address_price_per_hour) * times;
    const described = offers.map(
      (offer) =>
        `${offer.nodes * times} × ${offer.instance_type}${offer.spot ? " (spot)" : ""} at ${offer.target} ${offer.zone ?? offer.region ?? ""}: ` +
        `${dollars(whole(offer))} an hour`,
    );
    const title = `${restarts ? `Start ${restarts}` : "Rent machines"} for ${offers.length > 1 ? "up to " : ""}${dollars(Math.max(...offers.map(whole)))} an hour?`;
    const details = [
      ...(offers.length > 1 ? ["The first of these that is available:"] : []),
      list(described),
      ...warnings,
    ];
    return (await ask(title, details, restarts ? "Start" : "Rent")) && spend(path, body, most);
  }
}

async function undelivered(cluster, consequence) {
  const jobs = await call("GET", `/clusters/${cluster}/undelivered`);
  const warning = element(
    "div",
    { className: "banner warning" },
    prose(`It has the only copy of the outputs of these jobs. ${consequence}`),
    list(jobs.map((job) => `${job.name} (${job.id})`)),
  );
  return [jobs.map((job) => job.id), jobs.length ? [warning] : []];
}

function checkbox(text) {
  const box = element("input", { type: "checkbox" });
  return [box, element("label", { className: "check" }, box, text)];
}

const actions = {
  async update() {},

  async cancel({ job, group, name, unreachable }) {
    const [force, label] = checkbox("Its machines are gone for good: count it as cancelled anyway");
    const details = [
      "Its processes are stopped, and what it has produced so far is fetched.",
      ...(unreachable === undefined ? [] : [label]),
    ];
    if (!(await ask(`Cancel ${name}?`, details, `Cancel the ${job ? "job" : "group"}`, "danger"))) return;
    await post(`${pathOf(job, group)}/cancel`, { force: force.checked });
    return `Told ${name} to stop.`;
  },

  async resume({ job, group }) {
    await post(`${pathOf(job, group)}/resume`);
  },

  async forward({ job }) {
    await post(`/jobs/${job}/forward`);
    return "Its ports are links now, on the machine that the console runs on.";
  },

  async rerun({ job, group, name, failed }) {
    const others = [
      ...(await call("GET", "/targets")).map((target) => new Option(target)),
      new Option("The cheapest cloud", "cloud"),
    ];
    const on = element("select", {}, new Option("The same place", ""), ...others);
    const [only, label] = checkbox(`Only what did not succeed (${failed})`);
    const details = [
      "It gets the same settings and files, whatever has been edited since.",
      element("label", {}, "Run it on", on),
    ];
    const changes = element("textarea", { rows: 3, placeholder: "env.LR=1e-4", spellcheck: false });
    const [continuing, from] = checkbox("Start from its outputs");
    if (job) details.push(element("label", {}, "Changes, one key=value on each line", changes), from);
    if (Number(failed)) details.push(label);
    if (!(await ask(`Run ${name} again?`, details, "Rerun"))) return;
    const started = await spend(`${pathOf(job, group)}/rerun`, {
      on: on.value || null,
      ...(job && { overrides: changes.value.split("\n").filter((line) => line.trim()), continuing: continuing.checked }),
      ...(group && { failed: only.checked }),
    });
    if (started) location.assign(`/${job ? "jobs" : "groups"}/${started.job}`);
  },

  async stop({ cluster }) {
    const [, warning] = await undelivered(cluster, "They stay on its disks until it is started again.");
    if (!(await ask(`Stop ${cluster}?`, ["Its disks are kept, and paid for.", ...warning], "Stop"))) return;
    await post(`/clusters/${cluster}/stop`);
    return `Stopped ${cluster}.`;
  },

  async start({ cluster }) {
    return (await spend(`/clusters/${cluster}/start`)) && `Started ${cluster}.`;
  },

  async down({ cluster, active }) {
    const [held, warning] = await undelivered(
      cluster,
      "They are delivered first. If that fails the cluster stays, unless you force it.",
    );
    const cancelling = Number(active) ? `cancel its active jobs (${active}), and ` : "";
    const [force, label] = checkbox(
      `Force: ${cancelling}go on if a step fails${held.length ? ", even if that destroys these outputs" : ""}`,
    );
    const details = [
      "Its `teardown` runs, and its workspaces and rented machines are deleted. The logs of its jobs stay.",
      ...warning,
      label,
    ];
    if (!(await ask(`Delete ${cluster}?`, details, "Delete", "danger"))) return;
    await post(`/clusters/${cluster}/down`, { force: force.checked, may_lose: held });
    return `Deleted ${cluster}.`;
  },

  async setSecret(_, form) {
    const [name, value] = ["name", "value"].map((field) => form.elements[field].value);
    // As on the command line, the line end that comes with a pasted value is no part of it.
    await call("PUT", `/secrets/${encodeURIComponent(name)}`, { value: value.replace(/\n$/, "") });
    form.reset();
    return `Saved \`${name}\`.`;
  },

  async replaceSecret({ secret }) {
    const { elements } = document.getElementById("secret");
    elements.name.value = secret;
    elements.value.focus();
  },

  async deleteSecret({ secret }) {
    if (
      !(await ask(`Delete ${secret}?`, ["Jobs that list it will not start until it is set again."], "Delete", "danger"))
    )
      return;
    await call("DELETE", `/secrets/${secret}`);
    return `Deleted \`${secret}\`.`;
  },

  async addBucket(_, form) {
    const { url, endpoint, writable } = form.elements;
    const login = Object.fromEntries(
      [...form.querySelectorAll("[data-login]")].map((field) => [field.name, field.value]),
    );
    const stored = Object.keys(await call("GET", "/secrets"));
    const replaced = form.dataset.secrets.split(" ").filter((name) => stored.includes(name));
    if (replaced.length && Object.values(login).some((value) => value.trim())) {
      const fates = replaced.map((name) => `${name} is ${login[name]?.trim() ? "replaced" : "deleted"}`);
      const details = ["One login serves all buckets of a vendor. If the new one works:", list(fates)];
      if (!(await ask("Replace the stored login?", details, "Replace", "danger"))) return;
    }
    const added = await post("/buckets", {
      url: url.value,
      endpoint: endpoint.value,
      writable: writable.checked,
      login,
    });
    form.reset();
    return `${added.url} works.`;
  },

  async testBucket({ bucket }) {
    return !(await post("/buckets/test", { url: bucket })).problem && `${bucket} works.`;
  },

  async removeBucket({ bucket }) {
    if (
      await ask(
        `Remove ${bucket} from this list?`,
        ["Its data stays, and so does the login, among the secrets."],
        "Remove",
        "danger",
      )
    ) {
      await post("/buckets/remove", { url: bucket });
    }
  },
};

/** `source` is the button or form that names the action, and `button` shows that it is at work. */
export async function perform(source, button) {
  if (button.hasAttribute("aria-busy")) return;
  button.setAttribute("aria-busy", "true");
  for (const earlier of document.querySelectorAll("#toasts .error")) earlier.remove();
  try {
    const said = await actions[source.dataset.action]({ ...source.parentElement.dataset, ...source.dataset }, source);
    if (said) toast(said);
  } catch (error) {
    toast(error.message, "error");
  }
  await update();
  button.removeAttribute("aria-busy");
}

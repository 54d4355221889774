// Writes times in the reader's zone, and keeps running durations running.

const TIME = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const formats = {
  today: new Intl.DateTimeFormat(undefined, TIME),
  otherDay: new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...TIME, second: undefined }),
  precise: new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...TIME, fractionalSecondDigits: 3 }),
};
const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
let renderedAt = 0;

/** Called with each page as it comes from the server. */
export function setTimes(page) {
  const today = new Date().toDateString();
  for (const element of page.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const kind = "precise" in element.dataset ? "precise" : time.toDateString() === today ? "today" : "otherDay";
    element.textContent = formats[kind].format(time);
    element.title = time.toString();
  }
  renderedAt = performance.now();
  tick(page);
}

export function tick(page) {
  for (const element of page.querySelectorAll("[data-elapsed]")) {
    element.textContent = duration(Number(element.dataset.elapsed) + (performance.now() - renderedAt) / 1000);
  }
}

function duration(seconds) {
  const first = UNITS.findIndex(([, length]) => seconds >= length);
  if (first < 0) return "0s";
  const parts = UNITS.slice(first, first + 2).map(([unit, length]) => {
    const amount = Math.floor(seconds / length);
    seconds -= amount * length;
    return amount ? amount + unit : "";
  });
  return parts.join("");
}

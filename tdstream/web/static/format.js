// Numbers as people read them. The server sends null for NaN and for an unbounded interval.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const BY_DIGITS = Array.from(
  { length: 17 },
  (_, at) => new Intl.NumberFormat("en", { maximumSignificantDigits: at + 1 }),
);
const BY_DECIMALS = Array.from(
  { length: 21 },
  (_, decimals) => new Intl.NumberFormat("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals }),
);
const EXACT_DIGITS = 9; // an interval narrower than this shows is only rounding

export const THIN = "too little data";
export const GAIN = "gain per unit of time";

export const count = (amount) => amount.toLocaleString("en");
export const compact = (amount) => COMPACT.format(amount);
export const perSecond = (rate) => (rate < 0.01 ? "under 0.01/s" : `${compact(rate)}/s`);
export const plural = (amount, one, many = `${one}s`) => `${count(amount)} ${amount === 1 ? one : many}`;
export const clock = (epochSeconds) => new Date(epochSeconds * 1000).toLocaleString();
export const percent = (share) => `${number(100 * share, 3)}%`;
export const sentence = (text) => (/[.?”]$/.test(text) ? text : `${text}.`);

const magnitude = (size) => Math.floor(Math.log10(Math.abs(size)));
const isExtreme = (value) => Math.abs(value) >= 1e12 || (value !== 0 && Math.abs(value) < 1e-5);

export function number(value, digits = 4) {
  if (value == null) return "no data";
  if (isExtreme(value)) return Number(value.toPrecision(digits)).toExponential();
  return BY_DIGITS[Math.max(digits, magnitude(value) + 1) - 1].format(value + 0);
}

/** With every digit, for the parts of a state. */
export const exact = (value) => (isExtreme(value) ? String(value) : number(value, 17));

/** Down to the digit for 10 to the power `last`. */
function roundedAt(value, last) {
  if (isExtreme(value) || last < -20) return number(value, Math.min(Math.max(magnitude(value) - last + 1, 2), 17));
  return BY_DECIMALS[Math.max(0, -last)].format(value);
}

/** One of a series' values and its interval, as text. The digits show two of the interval's width. */
export function estimated({ values, low: lows, high: highs }, at) {
  const [value, low, high] = [values[at], lows?.[at], highs?.[at]];
  if (value === null) return ["no value", ""];
  if (low == null || high == null)
    return [number(value, Math.min(Math.max(5, magnitude(value) + 3), 14)), lows ? THIN : "no intervals"];
  const size = Math.max(-low, high);
  if (high - low <= size / 10 ** EXACT_DIGITS) {
    return [number(value, EXACT_DIGITS), `${number(low, EXACT_DIGITS)} to ${number(high, EXACT_DIGITS)}`];
  }
  const last = Math.min(magnitude(high - low) - 1, magnitude(size) - 2);
  const finest = Math.max(Math.min(last, magnitude(value) - 1), last - 2);
  return [roundedAt(value, value ? finest : last), `${roundedAt(low, last)} to ${roundedAt(high, last)}`];
}

export function bytes(amount) {
  return amount < 2 ** 20 ? `${Math.ceil(amount / 2 ** 10)} KB` : `${number(amount / 2 ** 20, 3)} MB`;
}

export function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

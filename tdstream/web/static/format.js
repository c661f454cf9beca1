// Numbers as people read them. The server sends null for NaN and for an unbounded interval.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (amount) => amount.toLocaleString("en");
export const compact = (amount) => COMPACT.format(amount);
export const plural = (amount, one, many = `${one}s`) => `${count(amount)} ${amount === 1 ? one : many}`;
export const clock = (epochSeconds) => new Date(epochSeconds * 1000).toLocaleString();

export function number(value, digits = 4) {
  if (value == null) return "no data";
  const size = Math.abs(value);
  const extreme = size >= 1e7 || (size > 0 && size < 1e-4);
  return extreme ? value.toExponential(digits - 1) : value.toLocaleString("en", { maximumSignificantDigits: digits });
}

/** A value and its interval as text, with enough digits to show two of the interval's width. */
export function estimated(value, low, high) {
  if (low == null || high == null) return [number(value, 5), "–"];
  const magnitude = (size) => Math.floor(Math.log10(size));
  const needed = high > low ? magnitude(Math.max(-low, high)) - magnitude(high - low) + 2 : 0;
  const digits = Math.min(Math.max(needed, 4), 14);
  return [number(value, Math.max(digits, 5)), `${number(low, digits)} to ${number(high, digits)}`];
}

export function bytes(amount) {
  return amount < 2 ** 20 ? `${Math.ceil(amount / 2 ** 10)} KB` : `${number(amount / 2 ** 20, 3)} MB`;
}

export function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

// Showing a pass's change. Each line comes with "+", "-" or a space before it.

// How many unchanged lines are shown on each side of a change.
const CONTEXT_LINES = 3;
// The type in a line such as `lv: R.Tensor(...) = ...`.
const ANNOTATION = /^(.\s*\w+): R\..*?(?= = )/;
// Comparing two lines takes a step for each pair of their words. Longer lines get no marks on their words.
const MOST_COMPARISONS = 40_000;

const untyped = (line) => line.replace(ANNOTATION, "$1");
const words = (line) => line.slice(1).match(/\w+|\s+|./gu) ?? [];

// The lines in runs that share a mark. One element for each run keeps a long program quick.
function markedRuns(lines) {
  const runs = [];
  for (const line of lines) {
    if (runs.at(-1)?.[0][0] === line[0]) runs.at(-1).push(line);
    else runs.push([line]);
  }
  return runs;
}

// Which removed line became which added one: that which binds the same name, or else that in the same place.
function partners(removed, added) {
  const bound = (line) => line.slice(1).match(/^\s*(def )?[\w, ]*/)[0];
  const byName = new Map(added.map((line, index) => [bound(line), index]));
  const taken = new Set();
  return removed.map((line, index) => {
    const partner = byName.get(bound(line)) ?? (removed.length === added.length ? index : undefined);
    if (taken.has(partner)) return undefined;
    taken.add(partner);
    return partner;
  });
}

// For each of two lists of words, the positions of those in their longest common subsequence.
function common(a, b) {
  // length[i][j] is that of the longest common subsequence of a from i on, and b from j on.
  const length = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--)
    for (let j = b.length - 1; j >= 0; j--)
      length[i][j] = a[i] === b[j] ? length[i + 1][j + 1] + 1 : Math.max(length[i + 1][j], length[i][j + 1]);
  const kept = [new Set(), new Set()];
  for (let i = 0, j = 0; i < a.length && j < b.length;) {
    if (a[i] === b[j]) {
      kept[0].add(i++);
      kept[1].add(j++);
    } else if (length[i + 1][j] >= length[i][j + 1]) i++;
    else j++;
  }
  return kept;
}

// Two versions of a line, each with a mark on the words that the other lacks.
function withMarks(...pair) {
  const sides = pair.map(words);
  if (sides[0].length * sides[1].length > MOST_COMPARISONS) return pair;
  return common(...sides).map((kept, side) => {
    const parts = [pair[side][0]];
    sides[side].forEach((word, at) => {
      if (kept.has(at)) parts.push(word);
      else if (parts.at(-1) instanceof Element) parts.at(-1).append(word);
      else parts.push(html("mark", {}, word));
    });
    return parts;
  });
}

// A run of removed lines and the added ones after it, with their words marked. `shown` may hide the types.
function replacement(removed, added, shown) {
  const [before, after] = [removed.map(shown), added.map(shown)];
  partners(removed, added).forEach((j, i) => {
    if (j === undefined) return;
    const onlyInType = before[i].slice(1) === after[j].slice(1); // then the type is shown after all
    [before[i], after[j]] = onlyInType ? withMarks(removed[i], added[j]) : withMarks(before[i], after[j]);
  });
  return [before, after];
}

function linesElement(run, kind = null) {
  const text = run.map((line) => [line, "\n"]);
  return run.length > 0 && html("div", { class: kind }, text);
}

// A run of unchanged lines. Those that are not next to a change are behind a button.
function folded(run, followsChange, precedesChange) {
  const start = followsChange ? CONTEXT_LINES : 0;
  const stop = run.length - (precedesChange ? CONTEXT_LINES : 0);
  if (stop - start < CONTEXT_LINES || !(followsChange || precedesChange)) return linesElement(run);
  const click = (event) => event.currentTarget.replaceWith(linesElement(run.slice(start, stop)));
  const fold = html("button", { class: "fold", click }, `⋯ ${stop - start} unchanged lines`);
  return [linesElement(run.slice(0, start)), fold, linesElement(run.slice(stop))];
}

function diff(lines, typed) {
  const shown = typed ? (line) => line : untyped;
  const parts = markedRuns(lines).map((run, index, runs) => {
    const [previous, mark, next] = [index - 1, index, index + 1].map((at) => runs[at]?.[0][0]);
    if (mark === "-") {
      const [before, after] = replacement(run, next === "+" ? runs[index + 1] : [], shown);
      return [linesElement(before, "removed"), linesElement(after, "added")];
    }
    // Lines that replace others have been shown with those.
    if (mark === "+") return previous !== "-" && linesElement(run.map(shown), "added");
    return folded(run.map(shown), previous !== undefined, next !== undefined);
  });
  return html("div", { class: "diff" }, parts);
}

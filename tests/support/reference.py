"""Random lists of steps, and a plain reference for them that holds every row in memory."""

from dataclasses import dataclass, field


@dataclass
class Row:
    values: dict
    failed: dict = field(default_factory=dict)
    """By column, the step that is to blame."""
    blocked: str | None = None
    """The step to blame, if no later one may work on this row."""
    is_no_part: bool = False
    parents: dict = field(default_factory=dict)

    def copy(self, **changes):
        return Row(**vars(self) | {"values": dict(self.values), "failed": dict(self.failed)} | changes)

    def lacks(self, *columns):
        return self.blocked or next((step for column, step in self.failed.items() if column in columns), None)

    def give(self, name, value, failed=None):
        self.values[name] = None if failed else value
        self.failed |= {name: failed} if failed else {}


class Reference:
    """Each method adds a random step, and does to the rows what the manual says of it."""

    def __init__(self, records, chance):
        self.chance, self.steps, self.prompts = chance, [], set()
        self.rows = [Row(dict(record)) for record in records]
        self.texts, self.lists, self.open = ["text"], [], []

    def add(self):
        kinds = [self.ask, self.ask, self.compute, self.filter] + [self.parts] * 2 * (len(self.open) < 2)
        self.chance.choice(kinds + [self.collect] * 2 * bool(self.open) + [self.join] * 2 * bool(self.lists))(
            f"s{len(self.steps)}", self.chance.choice(self.texts)
        )

    def ask(self, name, column):
        other, condition = self.chance.choice(self.texts), self.chance.choice([None, *self.texts])
        when = {"when": f"len({condition}) % 3 > 0"} if condition else {}
        self.steps.append({"name": name, "prompt": f"{{{{ {other} }}}} {{{{ {column} }}}}", **when})
        for row in self.rows:
            prompt = f"{row.values[other] or ''} {row.values[column] or ''}"
            if failed := row.lacks(condition):
                row.give(name, None, failed)
            elif condition and not len(row.values[condition] or "") % 3:
                row.give(name, None)
            elif (failed := row.lacks(other, column)) or row.is_no_part or not prompt.strip():
                row.give(name, None, failed)
            else:
                self.prompts.add(prompt)
                row.give(name, f"echo {prompt}", name if prompt.endswith("bad") else None)
        self.texts.append(name)

    def compute(self, name, column):
        self.steps.append({"name": name, "compute": f"if({column} like '%z', {column}::int::text, left({column}, 7))"})
        for row in self.rows:
            value = row.values[column]
            row.give(name, value and value[:7], row.lacks(column) or (name if str(value).endswith("z") else None))
        self.texts.append(name)

    def join(self, name, _):
        column = self.chance.choice(self.lists)
        self.steps.append({"name": name, "compute": f"coalesce(list_aggregate({column}, 'string_agg', '+'), '')"})
        for row in self.rows:
            row.give(name, "+".join(one for one in row.values[column] or () if one is not None), row.lacks(column))
        self.texts.append(name)

    def filter(self, name, column):
        self.steps.append({"name": name, "filter": f"len({column}) % 4 <> 1"})
        kept = []
        for row in self.rows:
            holds = row.values[column] is not None and len(row.values[column]) % 4 != 1
            if row.lacks(column) or (not holds and row.lacks(*row.failed)):
                kept.append(row.copy(blocked=row.lacks(column) or row.lacks(*row.failed)))
            elif holds:
                kept.append(row)
        self.rows = kept

    def parts(self, name, column):
        step = {"explode": f"regexp_extract_all({column}, '\\S+')[:3]"}
        if is_split := self.chance.random() < 0.5:
            step = {"split": f"array_to_string(regexp_extract_all({column}, '[a-z]{{1,6}}')[:3], ' ')", "size": 1}
        self.steps.append({"name": name, **step})
        self.open.append((name, self.rows, list(self.texts), list(self.lists)))
        parts = []
        for number, row in enumerate(self.rows):
            text = row.values[column] or ""
            words = (text.replace("+", " ") if is_split else text).split()[:3]
            for word in (not row.lacks(column) and words) or [None]:
                part = row.copy(parents=row.parents | {name: number if word else ~number}, blocked=row.lacks(column))
                part.give(name, word, part.blocked)
                part.is_no_part |= word is None
                parts.append(part)
        self.rows = parts
        self.texts.append(name)

    def collect(self, *_):
        position = self.chance.randrange(len(self.open))
        name, parents, texts, lists = self.open[position]
        del self.open[position:]
        self.steps.append({"collect": name})
        columns = [step["name"] for step in self.steps if "name" in step and "filter" not in step]
        for number, parent in enumerate(parents):
            parts = [row for row in self.rows if row.parents[name] in (number, ~number)]
            for column in columns[columns.index(name) :]:
                failed = next(filter(None, (part.lacks(column) for part in parts)), None)
                parent.give(column, [part.values[column] for part in parts if part.parents[name] >= 0], failed)
        self.rows, self.lists, self.texts = parents, lists + self.texts[len(texts) :], texts


def random_job(chance, sizes=(1, 9, 25)):
    """The input's records, and the reference after its steps."""
    words = ["a", "bb", "ccc", "dddd", "z", "bad", "ee", "f"]
    texts = [" ".join(chance.choices(words, k=chance.randrange(4))) for _ in range(chance.choice(sizes))]
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    reference = Reference(records, chance)
    for _ in range(chance.randint(2, 7)):
        reference.add()
    return records, reference

"""The facts of a crate's public items, read from rustdoc's JSON, which leaves out hidden items."""

from collections.abc import Iterator

from rust_syntax import Json, Syntax, variant_of

# No caller relies on these: they are unstable, internal to a derive macro, or never called.
IGNORED_TRAITS = {
    "ComposeSchema",
    "Drop",
    "Freeze",
    "StructuralPartialEq",
    "TrivialClone",
    "UnsafeUnpin",
}


def crate_facts(document: Json) -> Iterator[str]:
    crate = Crate(document)
    for path, item in crate.exports:
        yield from crate.item_facts(path, item)


class Crate:
    def __init__(self, document: Json) -> None:
        self.index: dict[int, Json] = {item["id"]: item for item in document["index"].values()}
        root = self.index[document["root"]]
        self.exports = list(self.module_exports(root["name"], root))

        names = {int(id_): summary["path"][-1] for id_, summary in document["paths"].items()}
        # A caller knows a type by the name under which it is exported.
        for path, item in self.exports:
            names[item["id"]] = path.rpartition("::")[2]
        self.syntax = Syntax(names)

    def items(self, ids: list[int | None]) -> list[Json]:
        """The items that are public. The index lacks the others."""
        return [self.index[id_] for id_ in ids if id_ is not None and id_ in self.index]

    def module_exports(self, path: str, module: Json) -> Iterator[tuple[str, Json]]:
        """Each public item under a module, with the path by which a caller names it."""
        for item in self.items(module["inner"]["module"]["items"]):
            name = item["name"]
            if use := item["inner"].get("use"):
                name = use["name"]
                # The item of another crate is not in the index, so the `use` stands for it.
                item = self.index.get(use["id"], item)
            if "module" not in item["inner"]:
                yield f"{path}::{name}", item
            elif use and use["is_glob"]:
                yield from self.module_exports(path, item)
            else:
                yield from self.module_exports(f"{path}::{name}", item)

    def item_facts(self, path: str, item: Json) -> Iterator[str]:
        kind, inner = variant_of(item["inner"])
        match kind:
            case "struct" | "enum":
                yield f"{path}: is {kind}{self.syntax.generics(inner['generics'])}"
                members = self.field_facts if kind == "struct" else self.variant_facts
                yield from members(path, item)
                yield from self.impl_facts(path, inner["impls"])
            case "variant":
                yield f"{path}: is a {variant_of(inner['kind'])[0]} variant"
                yield from self.field_facts(path, item)
            case "trait":
                yield from self.trait_facts(path, inner)
            case "function":
                yield f"{path}: is {self.syntax.function(inner)}"
                if inner["header"]["is_const"]:
                    yield f"{path}: is const"
            case "constant" | "assoc_const" | "static" | "type_alias" | "assoc_type":
                type_ = f" {self.syntax.type(inner['type'])}" if inner["type"] else ""
                yield f"{path}: is {kind}{type_}"
                if kind == "constant" and inner["const"]["is_literal"]:
                    yield f"{path}: equals {inner['const']['expr']}"
            case _:
                yield f"{path}: exists"

    def field_facts(self, path: str, item: Json) -> Iterator[str]:
        """The fields of a struct or of a variant."""
        _, inner = variant_of(item["inner"])
        form, contents = variant_of(inner["kind"])
        if isinstance(contents, dict):
            ids, has_private_fields = contents["fields"], contents["has_stripped_fields"]
        else:
            ids = contents or []
            has_private_fields = None in ids
        can_be_built = is_exhaustive(item) and not has_private_fields
        if can_be_built:
            yield f"{path}: can be built and matched in {form} form"
        for field in self.items(ids):
            yield f"{path}.{field['name']}: is {self.syntax.type(field['inner']['struct_field'])}"
            if can_be_built:
                yield f"{path}: requires the field {field['name']}"

    def variant_facts(self, path: str, item: Json) -> Iterator[str]:
        enum = item["inner"]["enum"]
        can_be_matched = is_exhaustive(item) and not enum["has_stripped_variants"]
        if can_be_matched:
            yield f"{path}: can be matched without a wildcard"
        for variant in self.items(enum["variants"]):
            yield from self.item_facts(f"{path}::{variant['name']}", variant)
            if can_be_matched:
                yield f"{path}: requires an arm for {variant['name']}"

    def trait_facts(self, path: str, trait: Json) -> Iterator[str]:
        unsafe = "unsafe " if trait["is_unsafe"] else ""
        generics = self.syntax.generics(trait["generics"])
        yield f"{path}: is {unsafe}trait{generics} {self.syntax.bounds(trait['bounds'])}".rstrip()
        if trait["is_dyn_compatible"]:
            yield f"{path}: can be dyn"
        for member in self.items(trait["items"]):
            yield from self.item_facts(f"{path}::{member['name']}", member)
            kind, inner = variant_of(member["inner"])
            default = {"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]
            if not inner[default]:
                yield f"{path}: requires an implementation of {member['name']}"
        yield from self.impl_facts(path, trait["implementations"])

    def impl_facts(self, path: str, ids: list[int | None]) -> Iterator[str]:
        for item in self.items(ids):
            impl = item["inner"]["impl"]
            if impl["trait"] is None:
                for member in self.items(impl["items"]):
                    yield from self.item_facts(f"{path}::{member['name']}", member)
            elif not impl["blanket_impl"] and not impl["is_negative"]:
                yield from self.trait_impl_facts(path, impl)

    def trait_impl_facts(self, path: str, impl: Json) -> Iterator[str]:
        trait = self.syntax.path(impl["trait"])
        if trait in IGNORED_TRAITS:
            return
        generics = self.syntax.generics(impl["generics"])
        header = f"impl{generics} {trait} for {self.syntax.type(impl['for'])}"
        yield f"{path}: has {header}"
        for member in self.items(impl["items"]):
            if associated := member["inner"].get("assoc_type"):
                type_ = self.syntax.type(associated["type"])
                yield f"{path}: has {header} with {member['name']} = {type_}"


def is_exhaustive(item: Json) -> bool:
    return "non_exhaustive" not in item["attrs"]

"""Writes the types and signatures of rustdoc's JSON as Rust.

A type is written without its module, and a parameter without its name, since neither matters to
a caller.
"""

from typing import Any

Json = dict[str, Any]


def variant_of(value: Json | str) -> tuple[str, Any]:
    """The name and the contents of a Rust enum's value in JSON."""
    if isinstance(value, str):
        return value, None
    return next(iter(value.items()))


def angled(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


class Syntax:
    def __init__(self, names: dict[int, str]) -> None:
        """`names` has the name of each type and trait, by its id."""
        self.names = names

    def type(self, type_: Json | str) -> str:
        kind, inner = variant_of(type_)
        match kind:
            case "primitive" | "generic":
                return str(inner)
            case "infer":
                return "_"
            case "resolved_path":
                return self.path(inner)
            case "tuple":
                return f"({self.types(inner)})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "borrowed_ref":
                lifetime = f"{inner['lifetime']} " if inner["lifetime"] else ""
                mutable = "mut " if inner["is_mutable"] else ""
                return f"&{lifetime}{mutable}{self.type(inner['type'])}"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                return "dyn " + " + ".join(self.path(each["trait"]) for each in inner["traits"])
            case "function_pointer":
                return f"fn{self.signature(inner['sig'])}"
            case "qualified_path":
                return f"{self.type(inner['self_type'])}::{inner['name']}"
        raise ValueError(f"rustdoc has a kind of type that this script does not know: {kind}")

    def types(self, types: list[Json]) -> str:
        return ", ".join(self.type(each) for each in types)

    def path(self, path: Json) -> str:
        name: str = self.names.get(path["id"], path["path"].rpartition("::")[2])
        if not path["args"]:
            return name
        kind, arguments = variant_of(path["args"])
        if kind == "parenthesized":
            return f"{name}({self.types(arguments['inputs'])}){self.output(arguments['output'])}"
        parts = [self.argument(each) for each in arguments["args"]]
        for constraint in arguments["constraints"]:
            kind, binding = variant_of(constraint["binding"])
            value = self.argument(binding) if kind == "equality" else self.bounds(binding)
            parts.append(f"{constraint['name']} = {value}")
        return name + angled(parts)

    def argument(self, argument: Json) -> str:
        kind, inner = variant_of(argument)
        if kind == "type":
            return self.type(inner)
        return str(inner["expr"] if kind == "const" else inner)

    def bounds(self, bounds: list[Json]) -> str:
        parts = []
        for kind, inner in map(variant_of, bounds):
            if kind == "trait_bound":
                maybe = "?" if inner["modifier"] == "maybe" else ""
                parts.append(maybe + self.path(inner["trait"]))
            elif kind == "use":
                parts.append("use" + angled([variant_of(each)[1] for each in inner]))
            else:
                parts.append(inner)
        return " + ".join(sorted(parts))

    def generics(self, generics: Json) -> str:
        """The parameters and their bounds, wherever the source has written those."""
        parameters, bounds = [], []
        for parameter in generics["params"]:
            details = parameter["kind"].get("type", {})
            # A synthetic parameter stands for an `impl Trait`, which the signature shows.
            if details.get("is_synthetic"):
                continue
            parameters.append(parameter["name"])
            if details.get("bounds"):
                bounds.append(f"{parameter['name']}: {self.bounds(details['bounds'])}")
        for kind, predicate in map(variant_of, generics["where_predicates"]):
            if kind == "bound_predicate":
                bounds.append(f"{self.type(predicate['type'])}: {self.bounds(predicate['bounds'])}")
        if bounds:
            parameters.append(f"where {', '.join(sorted(bounds))}")
        return angled(parameters)

    def function(self, function: Json) -> str:
        header = function["header"]
        qualifiers = "".join(f"{word} " for word in ["async", "unsafe"] if header[f"is_{word}"])
        generics = self.generics(function["generics"])
        return f"{qualifiers}fn{generics}{self.signature(function['sig'])}"

    def signature(self, signature: Json) -> str:
        parameters = []
        for name, type_ in signature["inputs"]:
            receiver = "self: " if name == "self" else ""
            parameters.append(receiver + self.type(type_))
        return f"({', '.join(parameters)}){self.output(signature['output'])}"

    def output(self, type_: Json | None) -> str:
        return f" -> {self.type(type_)}" if type_ else ""

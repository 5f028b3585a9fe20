"""Choosing the provider and model for a call."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from maitre.core.errors import CallError, suggest
from maitre.core.labels import Labels
from maitre.core.patterns import is_literal, matches
from maitre.core.provider import DIALECTS, Dialect, Provider


class Directory(Struct, frozen=True):
    """Everything that a choice depends on, apart from the call."""

    providers: Sequence[Provider]
    listed: Mapping[str, Collection[str]]  # the models that each provider last listed
    aliases: Mapping[str, str] = {}
    default_model: str | None = None


class Choice(Struct, frozen=True, gc=False):
    provider: Provider
    model: str | None  # as the provider knows it
    reason: str
    selected: bool = True  # by the request itself, so the client's own key may go along


def choose(directory: Directory, dialect: Dialect, model: str | None, labels: Labels) -> Choice:
    if not model and labels.measurement:
        raise CallError("model_required", "A measurement must name its model")
    wanted, steps = (model, []) if model else (directory.default_model, ["default_model"])
    if wanted is None:
        return _place(directory, dialect, None, labels.provider)
    if (target := _alias(directory.aliases, wanted)) is not None:
        wanted, steps = target, [*steps, "alias"]
    choice = _place(directory, dialect, wanted, labels.provider)
    if not steps:
        return choice
    try:
        selected = _place(directory, dialect, model, labels.provider).provider is choice.provider
    except CallError:
        selected = False
    return Choice(choice.provider, choice.model, ", ".join([*steps, choice.reason]), selected)


def model_names(directory: Directory) -> dict[str, Choice]:
    """Every name that is known to route, and where it goes."""
    names: dict[str, Choice] = {}

    def reaches(name: str, dialects: Sequence[str]) -> Choice | None:
        for dialect in DIALECTS:
            if dialect in dialects:
                try:
                    return choose(directory, dialect, name, Labels())
                except CallError:
                    continue
        return None

    for provider in directory.providers:
        for model in _known_models(directory, provider):
            for name in (model, f"{provider.name}/{model}"):
                choice = reaches(name, provider.dialects)
                if choice and choice.provider is provider and choice.model == model:
                    names.setdefault(name, choice)
                    break
    for name in filter(is_literal, directory.aliases):
        if choice := reaches(name, DIALECTS):
            names[name] = choice
    return names


def _place(directory: Directory, dialect: Dialect, model: str | None, label: str | None) -> Choice:
    named = {provider.name: provider for provider in directory.providers}
    speakers = [provider for provider in directory.providers if dialect in provider.dialects]
    if label:
        if label not in named:
            raise CallError("invalid_request", f"Unknown provider {label!r}; {suggest(label, named)}")
        provider = _speaking(named[label], dialect)
        if model and not _has_exactly(directory, provider, model):
            model = model.removeprefix(label + "/")
        return Choice(provider, model, "provider label")
    if model:
        prefix, _, rest = model.partition("/")
        for provider in directory.providers:
            if provider.self_hosted and dialect in provider.dialects and _has_exactly(directory, provider, model):
                return Choice(provider, model, "self-hosted model")
        for provider in directory.providers:  # not even a wrong dialect sends a local model elsewhere
            if provider.self_hosted and _has_exactly(directory, provider, model):
                _speaking(provider, dialect)
        if rest and prefix in named:
            return Choice(_speaking(named[prefix], dialect), rest, "provider prefix")
        for provider in speakers:
            if _serves(directory, provider, model):
                return Choice(provider, model, "serves the model")
    if len(named) == 1:
        return Choice(_speaking(directory.providers[0], dialect), model, "only provider")
    if not named:
        raise CallError("unknown_model", "No provider is configured: use --upstream URL or add one to maitre.toml")
    if not model:
        raise CallError("model_required", "Name a model, or set default_model in maitre.toml")
    known = [name for provider in speakers for name in _known_models(directory, provider)]
    hint = suggest(model, known) if known else "none of them lists any"
    raise CallError(
        "unknown_model",
        f"No provider serves {model!r} in the {dialect} dialect (write PROVIDER/MODEL to pick one); {hint}",
    )


def _speaking(provider: Provider, dialect: Dialect) -> Provider:
    if dialect not in provider.dialects:
        raise CallError(
            "invalid_request",
            f"Provider {provider.name!r} speaks {' and '.join(provider.dialects)}, not {dialect}, and maitre "
            f"does not translate. If it does speak {dialect}, add that to its dialects in maitre.toml",
        )
    return provider


def _alias(aliases: Mapping[str, str], model: str) -> str | None:
    if model in aliases:
        return aliases[model]
    return next((target for pattern, target in aliases.items() if matches(pattern, model)), None)


def _allows(provider: Provider, model: str) -> bool:
    return provider.models is None or any(matches(pattern, model) for pattern in provider.models)


def _known_models(directory: Directory, provider: Provider) -> list[str]:
    listed = [model for model in directory.listed.get(provider.name, ()) if _allows(provider, model)]
    return list(dict.fromkeys([*filter(is_literal, provider.models or ()), *listed]))


def _has_exactly(directory: Directory, provider: Provider, model: str) -> bool:
    listed = directory.listed.get(provider.name, ())
    if model in listed or f"{model}:latest" in listed:  # Ollama lists `tiny:latest` and answers to `tiny`
        return _allows(provider, model)
    return model in (provider.models or ())


def _serves(directory: Directory, provider: Provider, model: str) -> bool:
    return _has_exactly(directory, provider, model) if provider.models is None else _allows(provider, model)

"""Which provider a model's name means."""

from pathlib import PurePath

from maitre.core.errors import CallError, suggest
from maitre.core.patterns import is_literal, matches
from maitre.core.provider import Provider
from maitre.routing.terms import Ask, Choice, Directory


def place_named(directory: Directory, ask: Ask, model: str | None) -> Choice:
    """`place`, after the operator's aliases."""
    if not model or (target := aliased(directory, ask, model)) is model:
        return place(directory, ask, model)
    choice = place(directory, ask, target)
    return Choice(choice.provider, choice.model, "alias, " + choice.reason, selects(directory, ask, model, choice))


def selects(directory: Directory, ask: Ask, model: str | None, choice: Choice) -> bool:
    """Whether the request, left alone, would have gone to the same provider."""
    try:
        return place(directory, ask, model).provider is choice.provider
    except CallError:
        return False


def place(directory: Directory, ask: Ask, model: str | None) -> Choice:
    providers = directory.providers
    if label := ask.labels.provider:
        if (provider := named(directory, label)) is None:
            raise CallError(
                "invalid_request", f"Unknown provider {label!r}; {suggest(label, (p.name for p in providers))}"
            )
        if model and not has_exactly(directory, provider, model):
            model = model.removeprefix(label + "/")
        return Choice(fit(provider, ask), model, "provider label")
    if model:
        # Not even a wrong dialect sends a local model elsewhere.
        if hosts := [p for p in providers if p.self_hosted and has_exactly(directory, p, model)]:
            speaker = next((host for host in hosts if ask.dialect in host.dialects), hosts[0])
            return Choice(fit(speaker, ask), model, "self-hosted model")
        prefix, _, rest = model.partition("/")
        if (provider := named(directory, prefix)) and (rest or provider.is_agent):
            return Choice(fit(provider, ask), rest or None, "provider prefix")
        for provider in providers:
            if serves(directory, provider, model) and not unfit(provider, ask):
                return Choice(provider, model, "serves the model")
    if len(only := [provider for provider in providers if not provider.is_agent] or providers) == 1:
        return Choice(fit(only[0], ask), model, "only provider")
    if not providers:
        raise CallError("unknown_model", "No provider is configured: use --upstream URL or add one to maitre.toml")
    if not model:
        raise CallError("model_required", "Name a model, or set default_model in maitre.toml")
    known = [name for p in providers if ask.dialect in p.dialects for name in known_models(directory, p)]
    hint = suggest(model, known) if known else "none of them lists any"
    raise CallError(
        "unknown_model",
        f"No provider serves {model!r} in the {ask.dialect} dialect (write PROVIDER/MODEL to pick one); {hint}",
    )


def named(directory: Directory, name: str) -> Provider | None:
    for provider in directory.providers:
        if provider.name == name:
            return provider
    return None


def fit(provider: Provider, ask: Ask) -> Provider:
    if error := unfit(provider, ask):
        raise error
    return provider


def unfit(provider: Provider, ask: Ask) -> CallError | None:
    """Why a provider cannot take the call, whatever the model."""
    who = f"Provider {provider.name!r}"
    if ask.dialect not in provider.dialects:
        return CallError(
            "invalid_request",
            f"{who} speaks {' and '.join(provider.dialects)}, not {ask.dialect}, and maitre "
            f"does not translate. If it does speak {ask.dialect}, add that to its dialects in maitre.toml",
        )
    if not provider.is_agent:
        may_read = ask.workspace is None or (provider.plan and not ask.write)
        return None if may_read else CallError("invalid_request", f"{who} is no agent, so it cannot work in a folder")
    if not ask.is_text():
        return CallError("invalid_request", f"{who} is an agent CLI, which takes only plain text without tools")
    if ask.workspace is None:
        tame = provider.cli or provider.plan or not provider.workspaces
        return None if tame else CallError("forbidden", f"{who} is an agent with workspaces: give it a job with one")
    if not any(PurePath(ask.workspace or root).is_relative_to(root) for root in provider.workspaces):
        return CallError("forbidden", f"{who} may not work there; add the folder to its workspaces in maitre.toml")
    return None


def aliased(directory: Directory, ask: Ask, model: str) -> str:
    """The name after the operator's aliases. One that leads away from the provider label does not apply."""
    aliases = directory.aliases
    target = aliases.get(model) or next((name for pattern, name in aliases.items() if matches(pattern, model)), None)
    return model if target is None or is_elsewhere(directory, ask, target) else target


def is_elsewhere(directory: Directory, ask: Ask, entry: str) -> bool:
    prefix, _, rest = entry.partition("/")
    return ask.labels.provider not in (None, prefix) and bool(rest and named(directory, prefix))


def may_serve(directory: Directory, provider: Provider, model: str) -> bool:
    """A provider that lists nothing may serve anything."""
    return serves(directory, provider, model) or not known_models(directory, provider)


def _allows(provider: Provider, model: str) -> bool:
    return provider.models is None or any(matches(pattern, model) for pattern in provider.models)


def known_models(directory: Directory, provider: Provider) -> list[str]:
    listed = [model for model in directory.listed.get(provider.name, ()) if _allows(provider, model)]
    return list(dict.fromkeys([*filter(is_literal, provider.models or ()), *listed]))


def has_exactly(directory: Directory, provider: Provider, model: str) -> bool:
    listed = directory.listed.get(provider.name, ())
    if model in listed or f"{model}:latest" in listed:  # Ollama lists `tiny:latest` and answers to `tiny`
        return _allows(provider, model)
    return model in (provider.models or ())


def serves(directory: Directory, provider: Provider, model: str) -> bool:
    return has_exactly(directory, provider, model) if provider.models is None else _allows(provider, model)

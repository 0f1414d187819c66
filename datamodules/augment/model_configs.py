"""How a timm model wants its pixels."""

import functools
from typing import Any

from datamodules.errors import SettingError, suggest


def model_config(model: Any) -> dict[str, Any]:
    if model is None:
        return {}
    if not isinstance(model, str):
        if not hasattr(model, "pretrained_cfg"):
            raise SettingError(
                f"model={type(model).__name__} is not a timm model. Give `mean`, `std` and `crop_pct` instead."
            )
        return dict(model.pretrained_cfg)
    import timm

    if model.startswith(("hf-hub:", "hf_hub:")):
        return _from_hub(model.partition(":")[2]) | {"architecture": model}
    try:
        config = timm.get_pretrained_cfg(model)
    except RuntimeError:  # an unknown tag
        config = None
    if config is None:
        names = timm.list_pretrained() if "." in model else timm.list_models()
        raise SettingError(f"model={model!r} is not a name that timm knows.{suggest(model, names)}")
    return config.to_dict() | {"architecture": model}


@functools.cache
def _from_hub(repository: str) -> dict[str, Any]:
    from timm.models import load_model_config_from_hf

    try:
        return load_model_config_from_hf(repository)[0]
    except (OSError, ValueError, KeyError) as error:
        raise SettingError(
            f"Cannot get the timm config of model='hf-hub:{repository}': {error}. "
            "Correct the name, or give `mean`, `std` and `crop_pct` instead."
        ) from None

"""What can be done to rows between reading and writing, and what a step of your own is made of."""

from typing import TYPE_CHECKING

import lazy_loader

from shardwright.steps.registry import STEPS

if TYPE_CHECKING:
    from shardwright.schema.model import Feature as Feature
    from shardwright.schema.model import Schema as Schema
    from shardwright.steps.chat.step import Chat as Chat
    from shardwright.steps.features import with_features as with_features
    from shardwright.steps.fitted.numbers import Bucketize as Bucketize
    from shardwright.steps.fitted.numbers import Standardize as Standardize
    from shardwright.steps.fitted.vocabulary import Hash as Hash
    from shardwright.steps.fitted.vocabulary import Vocabulary as Vocabulary
    from shardwright.steps.grouped import Dedup as Dedup
    from shardwright.steps.grouped import Group as Group
    from shardwright.steps.joined.future import Future as Future
    from shardwright.steps.joined.step import History as History
    from shardwright.steps.joined.step import Join as Join
    from shardwright.steps.protocols import Fitter as Fitter
    from shardwright.steps.protocols import Regrouper as Regrouper
    from shardwright.steps.protocols import Step as Step
    from shardwright.steps.rowwise import Derive as Derive
    from shardwright.steps.rowwise import Drop as Drop
    from shardwright.steps.rowwise import Sample as Sample
    from shardwright.steps.rowwise import Select as Select
    from shardwright.steps.rowwise import Where as Where
    from shardwright.steps.text.pack import Pack as Pack
    from shardwright.steps.text.tokenize import Tokenize as Tokenize
    from shardwright.table.rows import Fault as Fault
    from shardwright.table.rows import Rows as Rows
else:
    _NAMES = {
        "features": ["Fault", "Feature", "Rows", "Schema", "with_features"],
        "protocols": ["Fitter", "Regrouper", "Step"],
    }
    for _name, _module in STEPS.items():
        _NAMES.setdefault(_module, []).append(_name.capitalize())
    __getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_NAMES)

"""Whole jobs. Beam is imported only once one has work to do."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from shardwright.pipelines.api import adopt, backfill, convert
    from shardwright.pipelines.job import Summary

__all__ = ["Summary", "adopt", "backfill", "convert"]

if not TYPE_CHECKING:
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__, submod_attrs={"api": ["adopt", "backfill", "convert"], "job": ["Summary"]}
    )

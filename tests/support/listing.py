"""The files that some inputs name."""

from shardwright.errors import Notices
from shardwright.sources.listing.files import Listing, parse_inputs
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions


def files_of(*inputs, notices=None, format=None, snapshot=None, **settings):
    options = ReadOptions(format=format, snapshot=snapshot)
    return Listing(parse_inputs(inputs), options, **settings).files(notices or Notices(), Reading(options))

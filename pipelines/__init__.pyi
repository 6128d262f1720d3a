from .api import adopt as adopt
from .api import backfill as backfill
from .api import convert as convert
from .job import Summary as Summary

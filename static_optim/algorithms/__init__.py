"""One short file per algorithm. Importing one here exports it, and enrols it in the tests."""

from static_optim.algorithms import mixing
from static_optim.algorithms.adadelta import Adadelta
from static_optim.algorithms.adafactor import Adafactor
from static_optim.algorithms.adagrad import Adagrad
from static_optim.algorithms.adam import Adam, AdamW
from static_optim.algorithms.adamax import Adamax
from static_optim.algorithms.ademamix import AdEMAMix
from static_optim.algorithms.asgd import ASGD
from static_optim.algorithms.hadron import Hadron
from static_optim.algorithms.hybrid import Hybrid
from static_optim.algorithms.kfac import KFAC
from static_optim.algorithms.lamb import Lamb
from static_optim.algorithms.lion import Lion
from static_optim.algorithms.muon import Muon
from static_optim.algorithms.nadam import NAdam
from static_optim.algorithms.normuon import NorMuon
from static_optim.algorithms.prodigy import Prodigy
from static_optim.algorithms.radam import RAdam
from static_optim.algorithms.rmsprop import RMSprop
from static_optim.algorithms.rprop import Rprop
from static_optim.algorithms.schedule_free import ScheduleFreeAdamW
from static_optim.algorithms.sgd import SGD
from static_optim.algorithms.sinkhorn import Sinkhorn
from static_optim.algorithms.soap import SOAP
from static_optim.algorithms.sophia import SophiaG
from static_optim.runtime import optimizer

_EXPORTED = {name: each for name, each in sorted(globals().items()) if isinstance(each, type)}
mixing.BY_NAME.update(
    {name.lower(): each for name, each in _EXPORTED.items() if each is not Hybrid}
)


def exported() -> "dict[str, type[optimizer.Optimizer]]":
    """The optimizers that the package exports, by name."""
    return dict(_EXPORTED)

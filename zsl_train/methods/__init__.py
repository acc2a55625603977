"""The registry of methods. A new method is one file and one line here."""

from zsl_runtime.errors import InputError
from zsl_runtime.utils.names import format_names, format_suggestion
from zsl_train.core.method import Method
from zsl_train.methods.cmt import Cmt
from zsl_train.methods.dap import Dap
from zsl_train.methods.dmap import Dmap
from zsl_train.methods.eszsl import Eszsl
from zsl_train.methods.fdat import Fdat
from zsl_train.methods.gazsl import Gazsl
from zsl_train.methods.gdan import Gdan
from zsl_train.methods.prompts import Prompts
from zsl_train.methods.prototype import Prototype
from zsl_train.methods.relation import Relation
from zsl_train.methods.ridge import Ridge
from zsl_train.methods.rkt import Rkt
from zsl_train.methods.sae import Sae
from zsl_train.methods.sensor import Sensor
from zsl_train.methods.signature import Signature
from zsl_train.methods.transfer_increment import TransferIncrement
from zsl_train.methods.vit_zsl import VitZsl

METHODS: dict[str, type[Method]] = {
    "prototype": Prototype,
    "prompts": Prompts,
    "signature": Signature,
    "sensor": Sensor,
    "sae": Sae,
    "eszsl": Eszsl,
    "ridge": Ridge,
    "dap": Dap,
    "cmt": Cmt,
    "rkt": Rkt,
    "transfer-increment": TransferIncrement,
    "fdat": Fdat,
    "dmap": Dmap,
    "vit-zsl": VitZsl,
    "gazsl": Gazsl,
    "gdan": Gdan,
    "relation": Relation,
}


def get_method(name: str) -> type[Method]:
    """Return the method registered as `name`, or raise InputError."""
    if name not in METHODS:
        raise InputError(
            f"There is no method {name!r}.{format_suggestion(name, METHODS)} "
            f"The methods are {format_names(['auto', *METHODS], 30)}."
        )
    return METHODS[name]

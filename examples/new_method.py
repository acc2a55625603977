"""A new method in one file. It inherits validation, calibration, export and the runtime.

An unseen class's prototype is an average of the seen class means, weighted by the similarity of
their descriptions. Usage: python new_method.py SAMPLES CLASSES
"""

import sys

from torch.nn.functional import normalize

from zsl_export import export
from zsl_runtime import evaluate
from zsl_train import train
from zsl_train.methods import METHODS, base


class Config(base.Config, frozen=True, kw_only=True):
    SEARCH = [{"sharpness": (2.0, 5.0, 10.0, 20.0)}]
    sharpness: base.Positive = 10.0


class Mixture(base.Method):
    config_type = Config

    @classmethod
    def fit(cls, data, config):
        means = normalize(data.means - data.mean)
        return cls.of(data, config, mean=data.mean, seen_rows=means, seen=base.scaled(data, config))

    def embed(self, features):
        return normalize(features - self.mean)

    def entry(self, descriptions):
        weights = (self.config.sharpness * self.scaled(descriptions) @ self.seen.T).softmax(dim=1)
        return normalize(weights @ self.seen_rows)


METHODS["mixture"] = Mixture

samples, classes = sys.argv[1:]
export(train(samples, classes, method="mixture"), "mixture.zsl")
print(f"{evaluate('mixture.zsl', samples).to_dict()['zsl']:.1f}")

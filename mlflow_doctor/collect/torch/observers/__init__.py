"""The built-in observers, one in each file. To add one, write its file and list it here."""

from mlflow_doctor.collect.loop.observer import LoopObserver
from mlflow_doctor.collect.torch.observers.batch_form import BatchForm
from mlflow_doctor.collect.torch.observers.batch_repeats import BatchRepeats
from mlflow_doctor.collect.torch.observers.call_order import CallOrder
from mlflow_doctor.collect.torch.observers.changes import Changes
from mlflow_doctor.collect.torch.observers.class_labels import Labels
from mlflow_doctor.collect.torch.observers.discarded_gradients import DiscardedGradients
from mlflow_doctor.collect.torch.observers.epoch_order import EpochOrders
from mlflow_doctor.collect.torch.observers.evaluation_mode import EvaluationMode
from mlflow_doctor.collect.torch.observers.gradient_norm import GradientNorm
from mlflow_doctor.collect.torch.observers.gradient_reset import GradientReset
from mlflow_doctor.collect.torch.observers.graph_lifetime import GraphLifetime
from mlflow_doctor.collect.torch.observers.held_out_steps import StepsOnHeldOutData
from mlflow_doctor.collect.torch.observers.ignored_labels import IgnoredLabels
from mlflow_doctor.collect.torch.observers.input_scale import InputSize
from mlflow_doctor.collect.torch.observers.loss_input import LossActivation
from mlflow_doctor.collect.torch.observers.loss_jumps import LossJumps
from mlflow_doctor.collect.torch.observers.loss_scaling import LossScaling
from mlflow_doctor.collect.torch.observers.loss_shapes import LossShapes
from mlflow_doctor.collect.torch.observers.model_structure import ModelStructure
from mlflow_doctor.collect.torch.observers.new_layers import NewLayers
from mlflow_doctor.collect.torch.observers.non_finite import NonFinite
from mlflow_doctor.collect.torch.observers.optimizer_steps import OptimizerCalls
from mlflow_doctor.collect.torch.observers.parameter_updates import ParameterUpdates
from mlflow_doctor.collect.torch.observers.relu_units import ReluUnits
from mlflow_doctor.collect.torch.observers.replicas import Replicas
from mlflow_doctor.collect.torch.observers.scheduler_steps import SchedulerCalls
from mlflow_doctor.collect.torch.observers.softmax_dimension import SoftmaxDimension
from mlflow_doctor.collect.torch.observers.split_inputs import InputsBySplit
from mlflow_doctor.collect.torch.observers.state_loads import StateLoads
from mlflow_doctor.collect.torch.observers.time_spent import TimeSpent
from mlflow_doctor.collect.torch.observers.token_batches import TokenInputs
from mlflow_doctor.collect.torch.observers.train_mode import TrainMode

OBSERVERS: list[type[LoopObserver]] = [
    BatchForm,
    BatchRepeats,
    CallOrder,
    Changes,
    DiscardedGradients,
    EpochOrders,
    EvaluationMode,
    GradientNorm,
    GradientReset,
    GraphLifetime,
    IgnoredLabels,
    InputSize,
    InputsBySplit,
    Labels,
    LossActivation,
    LossJumps,
    LossScaling,
    LossShapes,
    ModelStructure,
    NewLayers,
    NonFinite,
    OptimizerCalls,
    ParameterUpdates,
    ReluUnits,
    Replicas,
    SchedulerCalls,
    SoftmaxDimension,
    StateLoads,
    StepsOnHeldOutData,
    TimeSpent,
    TokenInputs,
    TrainMode,
]

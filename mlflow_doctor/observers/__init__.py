"""The built-in observers, one in each file. To add one, write its file and list it here."""

from mlflow_doctor.observers.batch_form import BatchForm
from mlflow_doctor.observers.batch_repeats import BatchRepeats
from mlflow_doctor.observers.broken_weights import BrokenWeights
from mlflow_doctor.observers.call_order import CallOrder
from mlflow_doctor.observers.changes import Changes
from mlflow_doctor.observers.class_labels import Labels
from mlflow_doctor.observers.closing_model import ClosingModel
from mlflow_doctor.observers.discarded_gradients import DiscardedGradients
from mlflow_doctor.observers.epoch_order import EpochOrders
from mlflow_doctor.observers.evaluation_mode import EvaluationMode
from mlflow_doctor.observers.gradient_norm import GradientNorm
from mlflow_doctor.observers.gradient_reset import GradientReset
from mlflow_doctor.observers.graph_lifetime import GraphLifetime
from mlflow_doctor.observers.held_out_steps import StepsOnHeldOutData
from mlflow_doctor.observers.ignored_labels import IgnoredLabels
from mlflow_doctor.observers.input_scale import InputSize
from mlflow_doctor.observers.label_in_input import LabelsInInput
from mlflow_doctor.observers.loader_rows import LoaderRows
from mlflow_doctor.observers.loss_input import LossActivation
from mlflow_doctor.observers.loss_jumps import LossJumps
from mlflow_doctor.observers.loss_scaling import LossScaling
from mlflow_doctor.observers.loss_shapes import LossShapes
from mlflow_doctor.observers.loss_targets import TargetRanges
from mlflow_doctor.observers.mode_switches import ModeSwitches
from mlflow_doctor.observers.model_structure import ComputedDtypes, ModelStructure
from mlflow_doctor.observers.new_layers import NewLayers
from mlflow_doctor.observers.non_finite import NonFinite
from mlflow_doctor.observers.objective import Objectives
from mlflow_doctor.observers.optimizer_steps import OptimizerCalls
from mlflow_doctor.observers.parameter_updates import ParameterUpdates
from mlflow_doctor.observers.relu_units import ReluUnits
from mlflow_doctor.observers.replicas import Replicas
from mlflow_doctor.observers.scheduler_steps import SchedulerCalls
from mlflow_doctor.observers.softmax_dimension import SoftmaxDimension
from mlflow_doctor.observers.split_inputs import InputsBySplit
from mlflow_doctor.observers.state_loads import StateLoads
from mlflow_doctor.observers.token_batches import TokenInputs
from mlflow_doctor.observers.train_mode import TrainMode
from mlflow_doctor.observing import LoopObserver

OBSERVERS: list[type[LoopObserver]] = [
    BatchForm,
    BatchRepeats,
    BrokenWeights,
    CallOrder,
    Changes,
    ClosingModel,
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
    LabelsInInput,
    LoaderRows,
    LossActivation,
    LossJumps,
    LossScaling,
    LossShapes,
    ModeSwitches,
    ModelStructure,
    ComputedDtypes,
    NewLayers,
    NonFinite,
    Objectives,
    OptimizerCalls,
    ParameterUpdates,
    ReluUnits,
    Replicas,
    SchedulerCalls,
    SoftmaxDimension,
    StateLoads,
    StepsOnHeldOutData,
    TargetRanges,
    TokenInputs,
    TrainMode,
]

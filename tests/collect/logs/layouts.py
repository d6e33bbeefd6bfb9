"""Console output in the layouts of well-known programs. Each function prints one logging step."""

from typing import NamedTuple

COUNT, PER_EPOCH = 40, 5


class Step(NamedTuple):
    number: int
    """From 1."""
    loss: float

    @property
    def epoch(self):
        return (self.number - 1) // PER_EPOCH + 1

    @property
    def batch(self):
        return (self.number - 1) % PER_EPOCH + 1

    @property
    def val(self):
        return round(self.loss + 0.05, 4)

    @property
    def clock(self):
        return f"10:{self.number // 60 % 60:02}:{self.number % 60:02}"

    def begins(self, text):
        return text * (self.batch == 1)

    def ends(self, text):
        return text * (self.batch == PER_EPOCH)


def steps(count=COUNT):
    return [Step(number, round(0.3 + 2 * 0.9**number + 0.003 * (number % 3), 4)) for number in range(1, count + 1)]


def bar(done, total, postfix=""):
    return f"{100 * done // total:3}%|{'█' * (10 * done // total):10}| {done}/{total} [00:{done % 60:02}<01:07,  1.29it/s{postfix}]"


LAYOUTS = {}
"""By name: the function, the name of the loss, whether it has a point a step, and the name of the validation loss."""


def layout(loss, val=None, by_step=True):
    def register(function):
        LAYOUTS[function.__name__] = function, loss, by_step, val
        return function

    return register


@layout("loss", "eval_loss")
def trainer(s):
    logs = {"loss": s.loss, "grad_norm": 1 + s.loss / 7, "learning_rate": 5e-5 * (41 - s.number), "epoch": s.number / 5}
    evaluation = {"eval_loss": s.val, "eval_runtime": 1.25, "epoch": s.number / 5}
    progress = "".join(f"\r{bar(s.number * 2 - back, 80)}" for back in (1, 0))
    return f"{progress}\r     \r{logs}\n" + s.ends(f"\n\r{bar(1, 2)}\x1b[A\n\r{bar(2, 2)}\x1b[A\r  \r{evaluation}\n")


@layout("loss", "eval_loss")
def trainer_with_quoted_values(s):
    evaluation = s.ends(f"{{'eval_loss': '{s.val}', 'epoch': '{s.epoch}'}}\n")
    return f"\r{bar(s.number, 40)}{{'loss': '{s.loss}', 'learning_rate': '5e-05', 'epoch': '{s.number / 5:g}'}}\n{evaluation}"


@layout("loss", "val_loss", by_step=False)
def keras_2(s):
    line = f"\r{s.batch}/5 [{'=' * s.batch}>....] - {'1s 5ms/step' if s.batch == 5 else 'ETA: 1:02'} - loss: {s.loss}"
    return s.begins(f"Epoch {s.epoch}/8\n") + "\b" * 9 + line + s.ends(f" - val_loss: {s.val}\n")


@layout("loss", "val_loss", by_step=False)
def keras_3(s):
    line = f"\r\x1b[1m{s.batch}/5\x1b[0m \x1b[32m━━━━\x1b[0m \x1b[1m0s\x1b[0m 20ms/step - accuracy: {1 - s.loss / 3:.4f} - loss: {s.loss}"
    saved = f"Epoch {s.epoch}: val_loss improved from {s.val + 0.1:.4f} to {s.val}, saving model to best.keras\n"
    return s.begins(f"Epoch {s.epoch}/8\n") + line + s.ends(f"{line} - val_loss: {s.val}\n{saved}")


@layout("train_loss")
def lightning(s):
    stale = f", val_loss={1 / s.epoch:.3f}" * (s.epoch > 1)
    drawn = [bar(s.batch, 5, f", v_num=0, train_loss={loss}{stale}") for loss in (9.5, s.loss)]
    return "".join(f"\rEpoch {s.epoch - 1}: {each}" for each in drawn) + s.ends(
        f"\n\rValidation DataLoader 0: {bar(2, 2)}\n"
    )


@layout("loss", "val loss")
def nanogpt(s):
    evaluation = s.ends(f"step {s.number * 10}: train loss {s.loss}, val loss {s.val}\nsaving checkpoint to out\n")
    return f"{evaluation}iter {s.number * 10}: loss {s.loss}, time 31.20ms, mfu -100.00%\n"


@layout("lm loss", "val/lm loss value")
def megatron(s):
    evaluation = f" validation loss at iteration {s.number} | lm loss value: {s.val:E} | lm loss PPL: {9 * s.val:E} |\n"
    return (
        f" [2024-05-01 {s.clock}] iteration {s.number:8}/      40 | consumed samples: {64 * s.number:8} | learning rate: "
        f"6.844E-06 | lm loss: {s.loss:E} | loss scale: 1.0 | number of nan iterations:   0 |\n{s.ends(evaluation)}"
    )


@layout("loss")
def torchtitan(s):
    line = f"2026-01-12 {s.clock},960 - root - INFO - \x1b[31mstep: {s.number:2}  \x1b[32mloss: {s.loss:7.4f}  tps: {s.number * 90:,}"
    return "".join(f"[rank{rank}]:[titan] {line}  mfu: 3.5%\x1b[39m\n" for rank in ((0, 1), (1, 0))[s.number % 2])


@layout("loss")
def mmengine(s):
    start = f"05/01 {s.clock} - mmengine - INFO - Epoch"
    evaluation = f"{start}(val) [{s.epoch}][50/50]    accuracy/top1: {90 - 20 * s.val:.4f}  time: 0.05\n"
    return f"{start}(train)  [{s.epoch}][{s.batch * 50:3}/250]  lr: 1.0000e-01  eta: 1 day, 2:03:04  loss: {s.loss}\n{s.ends(evaluation)}"


@layout("total_loss")
def detectron2(s):
    return f"[11/17 {s.clock} d2.utils.events]:  eta: 1:12:23  iter: {20 * s.number - 1}  total_loss: {s.loss}  loss_cls: 0.2  max_mem: 11810M\n"


@layout("loss", "val/loss")
def fairseq(s):
    start, updates = f"2024-05-01 {s.clock} | INFO |", s.number * 100
    return (
        f"{start} train_inner | epoch {s.epoch:03}:  {s.batch * 100} / 500 loss={s.loss}, num_updates={updates}, lr=0.0005\n"
        + s.ends(
            f"{start} valid | epoch {s.epoch:03} | valid on 'valid' subset | loss {s.val} | num_updates {updates} | best_loss 1.5\n"
            f"{start} train | epoch {s.epoch:03} | loss {s.loss + 0.1:.3f} | num_updates {updates} | lr 0.0005\n"
        )
    )


@layout("Loss", "test/Loss")
def timm(s):
    tests = "".join(
        f"Test: [{at:4}/48]  Time: 1.2 (1.3)  Loss:  0.{at}1 ({s.val + 48 - at:.4f})  Acc@1: 70.0 (71.0)\n"
        for at in (0, 48)
    )
    line = f"Train: {s.epoch - 1} [{s.batch * 50:4}/250 ({s.batch * 20:3}%)]  Loss: {s.loss} (2.93)  Time: 0.5s, 2000.1/s  (0.6s, 1900.2/s)"
    return f"{line}  LR: 1.000e-04  Data: 0.01 (0.02)\n{s.ends(tests)}"


@layout("box_loss", by_step=False)
def ultralytics(s):
    row = f"\r{s.epoch:8}/8      2.1G {s.loss:10}      1.234        216        640: {bar(s.batch, 5)}"
    scores = f"\n\r   Class     Images      Box(P      mAP50: {bar(1, 1)}\n   all        128      0.61      0.{50 + s.epoch}\n"
    return s.begins("\n      Epoch    GPU_mem   box_loss   cls_loss  Instances       Size\n") + row + s.ends(scores)


@layout("train-logloss")
def xgboost(s):
    return f"[{s.number - 1}]\ttrain-logloss:{s.loss}\teval-logloss:{s.val}\n"


@layout("training-l2")
def lightgbm(s):
    warning = "[LightGBM] [Warning] No further splits with positive gain, best gain: -inf\n"
    return f"{warning}[{s.number}]\ttraining's l2: {s.loss}\tvalid_1's l2: {s.val}\n"


@layout("loss")
def json_after_a_prefix(s):
    return f'I0501 {s.clock}.123456 1403 train.py:88] {{"step": {s.number}, "loss": {s.loss}, "lr": [0.001]}}\n'


@layout("loss")
def a_tensor_from_each_rank(s):
    return f"step={s.number} loss=tensor({s.loss}, device='cuda:0', grad_fn=<NllLossBackward0>)\n" * 4


@layout("loss")
def ranks_labelled_by_srun(s):
    return "".join(f"{rank}: Step {s.number}/40, loss = {s.loss + rank}\n" for rank in range(3))


@layout("Loss")
def epoch_and_step(s):
    return f"Epoch [{s.epoch}/8], Step [{s.batch * 100}/500], Loss: {s.loss}\n"


@layout("loss")
def two_bare_counters(s):
    return f"[{s.epoch}, {s.batch * 2000:5}] loss: {s.loss}\n"


@layout("loss", "test/Avg loss")
def under_an_epochs_title(s):
    evaluation = s.ends(f"Test Error: \n Accuracy: 71.2%, Avg loss: {s.val} \n\n".replace("\n Acc", " Acc"))
    return s.begins(f"Epoch {s.epoch}\n-------\n") + f"loss: {s.loss}  [{s.batch * 6400:5}/32000]\n{evaluation}"


@layout("train Loss", "val Loss", by_step=False)
def a_line_for_each_split(s):
    return s.ends(
        f"Epoch {s.epoch}/8\n----\ntrain Loss: {s.loss} Acc: 0.{s.epoch}5\nval Loss: {s.val} Acc: 0.{s.epoch}1\n\n"
    )


@layout("train_loss", "valid_loss", by_step=False)
def columns_under_one_header(s):
    header = "epoch     train_loss  valid_loss  time\n-----  -----\n" * (s.number == 1)
    return header + s.ends(f"{s.epoch}         {s.loss}    {s.val}    00:12\n")


@layout("Train Loss", "Val Loss", by_step=False)
def abbreviated(s):
    return s.ends(
        f"Epoch: {s.epoch:02} | Time: 0m 5s\n\tTrain Loss: {s.loss} | Train Acc: 80.00%\n\t Val. Loss: {s.val}\n"
    )


@layout("Loss")
def among_chinese(s):
    return f"第{s.number}轮 Epoch\uff1a{s.number}\uff0c损失Loss\uff1a{s.loss}\n"


@layout("loss")
def only_the_loss(s):
    return f"loss {s.loss}\n"


@layout("current loss")
def a_sentence(s):
    return f"After step {s.number}, the current loss is {s.loss}.\n"


@layout("train_loss", "val_loss")
def a_second_line_for_the_same_step(s):
    return f"step:{s.number}/40 train_loss:{s.loss} time:9ms\n" + s.ends(
        f"step:{s.number}/40 val_loss:{s.val} time:9ms\n"
    )


@layout("loss", "val/loss")
def a_verb_for_the_split(s):
    return f"step: {s.number}  loss: {s.loss}\n" + s.ends(f"validate step: {s.number}  loss: {s.val}\n")


@layout("Training loss", "Validation loss")
def the_step_between_name_and_value(s):
    evaluation = s.ends(f"Validation loss after epoch {s.epoch} = {s.val}\n")
    return f"Training loss (for one batch) at step {s.number}: {s.loss}\n{evaluation}"


@layout("LOSS train", "valid loss", by_step=False)
def splits_after_one_name(s):
    return s.ends(f"EPOCH {s.epoch}:\nLOSS train {s.loss} valid {s.val}\n")


@layout("train Loss", "val loss", by_step=False)
def splits_under_one_name(s):
    return s.ends(f"Epoch {s.epoch} | Loss: train {s.loss}, val {s.val}\n")


@layout("train loss", "val loss", by_step=False)
def two_names_and_two_values(s):
    return s.ends(f"epoch {s.epoch}: train/val loss => {s.loss}/{s.val}\n")


@layout("loss", "val/loss")
def the_same_bar_for_evaluation(s):
    batches = "".join(f"\r{bar(done, 2, f', loss={s.val + off:.4f}')}" for done, off in ((1, -0.2), (2, 0.2)))
    return s.begins(f"Epoch {s.epoch}\n") + f"\r{bar(s.batch, 5, f', loss={s.loss}')}" + s.ends(f"\n{batches}\n")


@layout("loss")
def a_bar_with_no_total(s):
    return f"\r{s.number}it [00:03,  3.10it/s, loss=tf.Tensor({s.loss}, shape=(), dtype=float32)]"


@layout("Loss")
def a_time_and_a_share_before_the_counter(s):
    share = f"Acc: 61.0% ({s.batch * 70}/{s.batch * 128})"
    return s.begins(f"\nEpoch: {s.epoch}\n") + f"Step: {50 + s.number % 7}ms | Loss: {s.loss} | {share} {s.batch}/5 \r"


@layout("loss", "val_loss", by_step=False)
def keras_on_a_generator(s):
    start = f"{s.batch}/Unknown" if s.number < 5 else f"{s.batch}/5 ━━━━"
    line = f"\r{start} 0s 20ms/step - loss: {s.loss}"
    return s.begins(f"Epoch {s.epoch}/8\n") + line + s.ends(f" - val_loss: {s.val}\n")


@layout("train l2")
def lightgbm_in_folds(s):
    return f"[{s.number}]\tcv_agg's train l2: {s.loss} + 0.003\tcv_agg's valid l2: {s.val} + 0.012\n"


def printed(name, points=None):
    return "".join(map(LAYOUTS[name][0], points or steps()))

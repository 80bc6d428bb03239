# quick's sizes with DecQN, prioritized replay and more frames. conf/task has budgets and action repeats by task.
extends: quick
algo: decqn
frames: ${times:128000,${env.action_repeat}}
data:
  # Longer returns and older transitions both come from a policy that is no longer the current one.
  n_step: 2
  replay_steps: 20000
  priority_exponent: 0.8
  num_envs: 4
  updates_per_step: 0.25
evaluation:
  every: ${times:16000,${env.action_repeat}}

# A PyTorch job whose image does not have rankscope. It needs no privilege, and runs with no monitor.
apiVersion: v1
kind: Pod
metadata:
  name: train-0
spec:
  restartPolicy: Never
  initContainers:
    - name: agent
      image: rankscope:0.1.0
      command: [cp, -r, /usr/lib/rankscope/python/., /opt/rankscope]
      volumeMounts:
        - {name: agent, mountPath: /opt/rankscope}
  containers:
    - name: train
      image: your-trainer:1
      # No `command`, so the image's entry point still sets up its environment and then runs these.
      # The shell adds to the image's PYTHONPATH, which a value under `env` would replace.
      args:
        - sh
        - -c
        - PYTHONPATH=/opt/rankscope${PYTHONPATH:+:$PYTHONPATH} exec "$@"
        - sh
        - torchrun
        - --nproc-per-node=8
        - train.py
      env:
        - {name: RANKSCOPE_HOOK, value: "1"}
        # The job is named after the address at which its pods meet. To name it after an operator's
        # label, set RANKSCOPE_JOB as "Job names" in docs/deploy.md shows.
      volumeMounts:
        - {name: agent, mountPath: /opt/rankscope, readOnly: true}
        # The folder and not the socket, so that a restarted monitor is found.
        - {name: socket, mountPath: /run/rankscope, readOnly: true}
  volumes:
    - name: agent
      emptyDir: {}
    - name: socket
      hostPath: {path: /run/rankscope, type: DirectoryOrCreate}

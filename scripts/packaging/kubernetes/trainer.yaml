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
      command: [torchrun, --nproc-per-node, "8", train.py]
      env:
        - {name: PYTHONPATH, value: /opt/rankscope}
        - {name: RANKSCOPE_HOOK, value: "1"}
        # The same in all the job's pods. Without it, each pod is a job of its own name.
        - {name: RANKSCOPE_JOB, value: train}
      volumeMounts:
        - {name: agent, mountPath: /opt/rankscope, readOnly: true}
        # The folder and not the socket, so that a restarted monitor is found.
        - {name: socket, mountPath: /run/rankscope, readOnly: true}
  volumes:
    - name: agent
      emptyDir: {}
    - name: socket
      hostPath: {path: /run/rankscope, type: DirectoryOrCreate}

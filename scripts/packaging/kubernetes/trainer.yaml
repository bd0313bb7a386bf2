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
        - name: RANKSCOPE_K8S_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        # It must be the same in all the job's pods. In an operator's pod template, use its label:
        #   PyTorchJob  metadata.labels['training.kubeflow.org/job-name']
        #   JobSet      metadata.labels['jobset.sigs.k8s.io/jobset-name']
        #   Volcano     metadata.labels['volcano.sh/job-name']
        #   KubeRay     metadata.labels['ray.io/cluster']
        - name: RANKSCOPE_K8S_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - {name: RANKSCOPE_JOB, value: $(RANKSCOPE_K8S_NAMESPACE)/$(RANKSCOPE_K8S_NAME)}
      volumeMounts:
        - {name: agent, mountPath: /opt/rankscope, readOnly: true}
        # The folder and not the socket, so that a restarted monitor is found.
        - {name: socket, mountPath: /run/rankscope, readOnly: true}
  volumes:
    - name: agent
      emptyDir: {}
    - name: socket
      hostPath: {path: /run/rankscope, type: DirectoryOrCreate}

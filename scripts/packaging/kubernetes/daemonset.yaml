# A monitor on each node. Put your registry before the image's name.
apiVersion: v1
kind: Namespace
metadata:
  name: rankscope
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rankscope
  namespace: rankscope
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rankscope
  updateStrategy:
    rollingUpdate:
      maxSurge: 0 # a node's socket takes one monitor at a time
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rankscope
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9778"
    spec:
      hostPID: true # the probes and the trainers' sockets give the host's process ids
      hostNetwork: true # so that records carry the node's name, and not the pod's
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      containers:
        - name: monitor
          image: rankscope:0.1.0
          args: [serve, --config, /etc/rankscope.json, --metrics, "[$(NODE_IP)]:9778"]
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: metrics
              containerPort: 9778
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
          resources: # no CPU limit: a throttled monitor loses records
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 1Gi
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, SETUID, SETGID, KILL, SYSLOG, CHOWN]
            seccompProfile:
              type: RuntimeDefault
            appArmorProfile: # the default forbids looking at processes of another profile
              type: Unconfined
          volumeMounts:
            - {name: socket, mountPath: /run/rankscope}
            - {name: state, mountPath: /var/lib/rankscope}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: socket
          hostPath: {path: /run/rankscope, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/rankscope, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}

# A monitor on each node. Put your registry before the image's name.
#
# Its pods wait for the token that a scrape must send, as prometheus-kubernetes.yml does:
#   kubectl -n rankscope create secret generic rankscope-metrics \
#       --from-literal=token="$(openssl rand -hex 32)"
#
# Their logs name every tenant's jobs, so give tenants no rights in this namespace.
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
          args:
            - serve
            - --config=/etc/rankscope.json
            - --metrics=[$(NODE_IP)]:9778
            - --metrics-token-file=/etc/rankscope/metrics/token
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
              path: /healthz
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
            # Not a subPath, which would never see a new token.
            - {name: metrics-token, mountPath: /etc/rankscope/metrics, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/rankscope, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/rankscope, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
        - name: metrics-token
          secret: {secretName: rankscope-metrics, defaultMode: 0400}

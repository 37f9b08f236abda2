worker: {replicas: 1}

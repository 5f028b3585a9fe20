deadline: "1h"
backoff_min: "500ms"
backoff_max: "30s"
queue: 0

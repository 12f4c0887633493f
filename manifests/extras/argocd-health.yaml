# kubectl patch configmap argocd-cm -n argocd --patch-file <this file>
data:
  resource.customizations.health.trainer.kubeflow.org_TrainJob: |
    local status = obj.status or {}
    local ending = {Complete = "Healthy", Failed = "Degraded", Suspended = "Suspended"}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status == "True" and ending[condition.type] then
        return {status = ending[condition.type], message = condition.message}
      end
    end
    return {status = "Progressing", message = status.message or "waiting for the operator"}

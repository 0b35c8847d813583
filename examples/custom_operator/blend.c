/* A custom operator, out = x + share * y. A real package would bring a kernel of its own; this one borrows aclnnAdd's. */
#include <stddef.h>

#include "cann.h"

aclnnStatus aclnnBlendGetWorkspaceSize(const aclTensor* x, const aclTensor* y, float share, aclTensor* out,
    uint64_t* workspaceSize, aclOpExecutor** executor) {
    aclScalar* alpha = aclCreateScalar(&share, ACL_FLOAT);
    if (alpha == NULL) return ACLNN_ERR_INNER_NULLPTR;
    aclnnStatus status = aclnnAddGetWorkspaceSize(x, y, alpha, out, workspaceSize, executor);
    aclDestroyScalar(alpha);
    return status;
}

aclnnStatus aclnnBlend(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream) {
    return aclnnAdd(workspace, workspaceSize, executor, stream);
}

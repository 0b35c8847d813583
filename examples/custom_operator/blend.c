/* A custom operator, out = x + share * y. A real package would bring a kernel of its own; this one borrows aclnnAdd's. */
#include "cann.h"

aclnnStatus aclnnBlendGetWorkspaceSize(const aclScalar* share, const aclTensor* x, const aclTensor* y, aclTensor* out,
    uint64_t* workspaceSize, aclOpExecutor** executor) {
    return aclnnAddGetWorkspaceSize(x, y, share, out, workspaceSize, executor);
}

aclnnStatus aclnnBlend(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream) {
    return aclnnAdd(workspace, workspaceSize, executor, stream);
}

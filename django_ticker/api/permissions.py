"""Permissions: every route requires an active staff user with a model permission."""

from typing import Any

from rest_framework.permissions import SAFE_METHODS, DjangoModelPermissions
from rest_framework.request import Request

# The `perms_map` key for each unsafe action. Any other, such as `cancel`, counts as a PATCH.
_METHOD_BY_ACTION = {
    "create": "POST",
    "batch": "POST",
    "destroy": "DELETE",
    "batch_delete": "DELETE",
    "preview": "GET",
}


class StaffModelPermissions(DjangoModelPermissions):
    """Requires any one permission, not all: `change` includes `view`, as in the admin."""

    perms_map = DjangoModelPermissions.perms_map | {
        "GET": ["%(app_label)s.view_%(model_name)s", "%(app_label)s.change_%(model_name)s"]
    }

    def has_permission(self, request: Request, view: Any) -> bool:
        user: Any = request.user
        if not (getattr(user, "is_staff", False) and user.is_active):
            return False
        is_safe = request.method in SAFE_METHODS
        method = "GET" if is_safe else _METHOD_BY_ACTION.get(view.action, "PATCH")
        return any(
            user.has_perm(permission)
            for model in view.permission_models or [view.queryset.model]
            for permission in self.get_required_permissions(method, model)
        )

"""Routes that issue user tokens, and serve the page script."""

import secrets
import time
from pathlib import Path

from fastapi import APIRouter, Request, Response

from ctxrec_service.auth.public.tokens import Claims, sign_token
from ctxrec_service.auth.schemas import TokenRequest, UserToken
from ctxrec_service.errors import ConflictError
from ctxrec_service.http.permissions import requires
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName

VISITOR_TOKEN_SECONDS = 180 * 86_400
_SCRIPT = (Path(__file__).parent / "ctxrec.js").read_bytes()

router = APIRouter(responses={409: {"description": "The dataset has no public key"}})


@router.post("/tokens")
@requires("write")
async def create_user_token(
    body: TokenRequest, request: Request, dataset: DatasetName = DEFAULT_DATASET
) -> UserToken:
    """Signs a token with which a public key of the dataset can act as `user_id`."""
    claims = Claims(sub=body.user_id, exp=int(time.time()) + body.expires_in)
    return await _issue_token(request, dataset, claims)


@router.post("/visitors")
@requires("write")
async def create_visitor(request: Request, dataset: DatasetName = DEFAULT_DATASET) -> UserToken:
    """Issues a random visitor id and its token. A public key may call it.

    If a public key sends a visitor's token as `X-User-Token`, that visitor gets a new token.
    """
    current: Claims | None = request.scope.get("token_claims")
    user_id = current.sub if current and current.visitor else f"visitor-{secrets.token_hex(16)}"
    claims = Claims(sub=user_id, exp=int(time.time()) + VISITOR_TOKEN_SECONDS, visitor=True)
    return await _issue_token(request, dataset, claims)


async def _issue_token(request: Request, dataset: str, claims: Claims) -> UserToken:
    """Signs with the caller's own secret, or else with that of the dataset's newest public key."""
    key_cache, grant = request.app.state.key_cache, request.scope.get("public_grant")
    await key_cache.refresh()
    token_secrets = [grant.token_secret] if grant else key_cache.get_token_secrets(dataset)
    if not token_secrets:
        raise ConflictError(f"The dataset {dataset!r} has no public key; POST /keys creates one")
    token = sign_token(claims, token_secrets[0])
    return UserToken(user_id=claims.sub, token=token, expires_at=claims.exp)


@router.get("/ctxrec.js", include_in_schema=False)
async def get_script() -> Response:
    headers = {"Cache-Control": "public, max-age=3600", "Access-Control-Allow-Origin": "*"}
    return Response(_SCRIPT, headers=headers, media_type="text/javascript")

# Times one R peer on one problem, and prints JSON.
#   Rscript peers.R PEER FAMILY FILE ROWS       FILE holds doubles by column, the response last
#   Rscript peers.R PEER FAMILY FILE.csv FORMULA
# Loading packages and data is not timed.
arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
family <- arguments[2]
if (endsWith(arguments[3], ".csv")) {
  d <- read.csv(arguments[3], stringsAsFactors = TRUE, check.names = FALSE)
  f <- formula(terms(as.formula(arguments[4]), data = d, simplify = TRUE))
} else {
  values <- readBin(arguments[3], "double", file.size(arguments[3]) / 8)
  d <- as.data.frame(matrix(values, as.integer(arguments[4])))
  names(d)[ncol(d)] <- "y"
  if (family == "cox") names(d)[ncol(d) - 1] <- "time"
  f <- y ~ .
}
get_family <- function() if (grepl("(", family, fixed = TRUE)) eval(str2lang(family)) else get(family)()

fit_model <- function() {
  switch(family,
    cox = coxph(f, d),
    clogit = clogit(f, d),
    ordinal = MASS::polr(update(f, factor(.) ~ .), d),
    multinomial = nnet::multinom(f, d, trace = FALSE),
    negative_binomial = MASS::glm.nb(f, d),
    do.call(glm, list(f, get_family(), quote(d))))
}

run_branchglm <- function(metric) {
  BranchGLM::VariableSelection(f, data = d, family = tolower(get_family()$family),
                               link = get_family()$link, metric = metric,
                               showprogress = FALSE)$bestmetrics[1]
}

# Fits the full model and 31 random submodels. The column before the response is the grouping factor.
run_lme4 <- function() {
  set.seed(1)
  candidates <- names(d)[seq_len(ncol(d) - 2)]
  vapply(c(1, rep(0.5, 31)), function(probability) {
    f <- reformulate(c(candidates[runif(length(candidates)) < probability], sprintf("(1 | %s)", names(d)[ncol(d) - 1])), "y")
    -2 * c(logLik(if (family == "gaussian") lmer(f, d, REML = FALSE) else glmer(f, d, family)))
  }, 0)
}

run_peer <- switch(peer,
  lme4 = run_lme4,
  mice = function() {
    d[] <- lapply(d, function(column) if (is.factor(column)) factor(column, exclude = "") else column)
    mice::mice(d, m = 20, printFlag = FALSE)$m
  },
  lmSubsets = function() deviance(lmSubsets::lmSubsets(f, d)),
  leaps = function() {
    summary(leaps::regsubsets(y ~ ., d, nvmax = ncol(d) - 1, really.big = TRUE))$rss
  },
  BranchGLM = function() c(run_branchglm("AIC"), run_branchglm("BIC")),
  step = function() AIC(step(fit_model(), trace = 0)),
  glm = function() deviance(fit_model()),
  coxph = function() -2 * coxph(Surv(time, y) ~ ., d)$loglik[2]
)

if (family %in% c("cox", "clogit")) library(survival)
if (!peer %in% c("step", "glm", "coxph")) suppressMessages(library(peer, character.only = TRUE))
times <- system.time(answer <- run_peer())
seconds <- if (peer == "mice") times[["user.self"]] + times[["sys.self"]] else times[["elapsed"]]
cat("\n", jsonlite::toJSON(list(seconds = seconds, answer = as.vector(answer)), digits = NA))
